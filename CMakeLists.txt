cmake_minimum_required(VERSION 3.18)
# On Windows the CXX environment variable is ignored, because other tools often set it to MSVC.
if(SKBUILD AND (CMAKE_HOST_WIN32 OR CMAKE_SYSTEM_NAME STREQUAL Windows) AND NOT CMAKE_CXX_COMPILER)
  include(cmake/zig.cmake)
endif()
project(fastlstm VERSION 0.1.0 LANGUAGES CXX)

option(FASTLSTM_PYTHON "Build the Python extension instead of the installable C++ library" ON)
# Except on Linux, PyTorch bundles a different OpenMP runtime, and loading two aborts the process.
string(COMPARE EQUAL ${CMAKE_SYSTEM_NAME} Linux is_linux)
option(FASTLSTM_OPENMP "Use OpenMP if it is found" ${is_linux})
option(FASTLSTM_WERROR "Treat compiler warnings as errors" OFF)
option(FASTLSTM_AVX512 "On x86-64, compile the AVX-512 kernels" ON)
option(FASTLSTM_SANITIZE "For tests: enable AddressSanitizer and UBSan" OFF)
option(FASTLSTM_EMULATE "For tests: run the AVX-512 kernels on any x86 CPU, through SIMDe" OFF)

if(MSVC)
  message(FATAL_ERROR "fastlstm cannot be built with MSVC or clang-cl: it needs GCC's vector "
                      "extensions and options. On Windows, run `pip install .` without choosing a "
                      "compiler or a generator. That installs Clang.")
endif()
if(WIN32)
  set(system_sources windows.cpp)
elseif(APPLE)
  set(system_sources macos.cpp posix.cpp)
elseif(is_linux)
  set(system_sources cgroup.cpp linux.cpp posix.cpp)
else()
  message(FATAL_ERROR "CMAKE_SYSTEM_NAME is ${CMAKE_SYSTEM_NAME}, expected Linux, Darwin or Windows.")
endif()
if(NOT CMAKE_BUILD_TYPE AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization could inline instructions of a newer ISA into code that every CPU runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

# pip builds in a new directory every time, so this cache is what makes a second install fast.
if(SKBUILD AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${Python_EXECUTABLE}" -I -S "${PROJECT_SOURCE_DIR}/cmake/object_cache.py")
endif()

include_directories(csrc csrc/include)
# Every FMA is explicit, so that results do not depend on what the compiler chooses to contract.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra $<$<BOOL:${FASTLSTM_WERROR}>:-Werror>)

if(FASTLSTM_SANITIZE)
  add_compile_definitions(FASTLSTM_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/cells/*.cpp csrc/runtime/*.cpp csrc/sequence/*.cpp
     csrc/threads/*.cpp csrc/training/*.cpp)
set(platform_sources cores.cpp cpu.cpp pages.cpp ${system_sources})
list(TRANSFORM platform_sources PREPEND csrc/platform/)
add_library(fastlstm STATIC csrc/dispatch/dispatch.cpp ${platform_sources} ${sources})
add_library(fastlstm::fastlstm ALIAS fastlstm)
target_compile_features(fastlstm INTERFACE cxx_std_17)
target_include_directories(
  fastlstm INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include> $<INSTALL_INTERFACE:include>)
find_package(Threads REQUIRED)
target_link_libraries(fastlstm PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(FASTLSTM_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
endif()
if(OpenMP_CXX_FOUND)
  target_link_libraries(fastlstm PRIVATE OpenMP::OpenMP_CXX)
endif()

# The bindings come before the kernels, so that they are compiled first.
if(FASTLSTM_PYTHON)
  include(cmake/python.cmake)
endif()
include(cmake/isas.cmake)
if(NOT FASTLSTM_PYTHON)
  include(cmake/install.cmake)
  if(CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
    enable_testing()
    add_subdirectory(tests/native)
  endif()
endif()

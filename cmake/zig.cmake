# The compiler for Windows: the Clang inside Zig, which pip installs as the package `ziglang`.

if(SKBUILD_SOABI MATCHES "win32|win_arm64")
  message(FATAL_ERROR "On Windows, fastlstm requires an x86-64 Python, but SKBUILD_SOABI is ${SKBUILD_SOABI}.")
endif()

execute_process(COMMAND "${Python_EXECUTABLE}" -X utf8 -c "import ziglang; print(ziglang.__path__[0], end='')"
                OUTPUT_VARIABLE zig_directory ENCODING UTF8)
file(TO_CMAKE_PATH "${zig_directory}" zig_directory)
find_program(FASTLSTM_ZIG NAMES zig.exe zig PATHS "${zig_directory}" NO_DEFAULT_PATH REQUIRED)

# Without a target, Zig would compile everything for the CPU that it runs on.
set(CMAKE_CXX_COMPILER "${FASTLSTM_ZIG}" c++ -target x86_64-windows-gnu)
# Zig rebuilds libc++ for each combination of these flags, so CMake's checks must use them too.
set(CMAKE_CXX_FLAGS_INIT "-s -O2")
set(CMAKE_CXX_LINKER_DEPFILE_SUPPORTED FALSE)
set(CMAKE_AR "${FASTLSTM_ZIG}" CACHE FILEPATH "")
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "<CMAKE_AR> ar rcs <TARGET> <OBJECTS>")

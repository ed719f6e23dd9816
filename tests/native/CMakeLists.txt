if(FASTLSTM_SANITIZE OR CMAKE_CXX_FLAGS MATCHES "-fsanitize")
  set(uses_sanitizer ON)
endif()

set(test_names contention executors layer planner stream)
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  list(APPEND test_names cgroup cores)
endif()
check_cxx_symbol_exists(__GLIBC__ cstdlib FASTLSTM_GLIBC)
if(FASTLSTM_GLIBC AND NOT uses_sanitizer)
  list(APPEND test_names real_time)
endif()

foreach(name ${test_names})
  add_executable(test_${name} test_${name}.cpp)
  target_link_libraries(test_${name} PRIVATE fastlstm Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_options(test_${name} PRIVATE -O1)
  add_test(NAME ${name} COMMAND test_${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 300)  # Turns a deadlock into a failure.
endforeach()
if(cores IN_LIST test_names)
  set_tests_properties(cores PROPERTIES ENVIRONMENT OMP_NUM_THREADS=)
  target_link_libraries(test_cores PRIVATE $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
endif()

if(FASTLSTM_X86 AND NOT uses_sanitizer)
  add_test(NAME isa_symbols
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM}
                   "-DOBJECTS=$<TARGET_OBJECTS:kernels_avx2>;$<TARGET_OBJECTS:kernels_avx512>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_isa_symbols.cmake)
endif()

if(NOT uses_sanitizer)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME example
           COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp_stream
                   ${CMAKE_CURRENT_BINARY_DIR}/example --build-generator ${CMAKE_GENERATOR}
                   --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                   --test-command stream)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(example PROPERTIES FIXTURES_REQUIRED installed)
endif()

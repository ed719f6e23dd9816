# The linker keeps one copy of each inline function. If an ISA's object defined one outside the ISA's
# namespace, the linker could select that copy, and an older CPU would execute unsupported instructions.
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS} OUTPUT_VARIABLE symbols)
string(REGEX MATCHALL " [TW] [^\n]*" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "${NM} listed no functions in ${OBJECTS}, expected at least one")
endif()
list(FILTER functions EXCLUDE REGEX "fastlstm::avx")
if(functions)
  message(FATAL_ERROR "These functions are compiled for AVX, but are outside its namespace: ${functions}")
endif()

# The extension module.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB python_sources CONFIGURE_DEPENDS csrc/extension.cpp csrc/jax/*.cpp csrc/python/*.cpp)
add_library(bindings OBJECT ${python_sources})
target_include_directories(bindings PRIVATE fastlstm/include)
target_link_libraries(bindings PRIVATE pybind11::module)
# Otherwise __FILE__ would put pip's temporary directory into the object, and into its cache key.
target_compile_options(bindings PRIVATE "-fmacro-prefix-map=${pybind11_INCLUDE_DIR}=.")
# A unity build parses pybind11's headers once, which takes longer than compiling any of these files.
set_target_properties(bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# This is the longest compile job. The artificial dependency makes Ninja start it first, not last.
add_dependencies(fastlstm bindings)

pybind11_add_module(_fastlstm $<TARGET_OBJECTS:bindings>)
target_link_libraries(_fastlstm PRIVATE fastlstm)

# Top level, so that `import fastlstm` also works from the root of a clone.
install(TARGETS _fastlstm DESTINATION .)
install(FILES csrc/python/_fastlstm.pyi DESTINATION _fastlstm-stubs RENAME __init__.pyi)

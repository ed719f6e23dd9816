# The C++ library, for find_package(fastlstm).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/fastlstm)
install(TARGETS fastlstm EXPORT fastlstm-targets)
install(DIRECTORY csrc/include/ TYPE INCLUDE)
install(EXPORT fastlstm-targets NAMESPACE fastlstm:: DESTINATION ${package_directory})
configure_file(cmake/fastlstm-config.cmake.in fastlstm-config.cmake @ONLY)
write_basic_package_version_file(fastlstm-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/fastlstm-config.cmake
              ${PROJECT_BINARY_DIR}/fastlstm-config-version.cmake DESTINATION ${package_directory})

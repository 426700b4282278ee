include(CMakePackageConfigHelpers)
set(config_dir ${CMAKE_INSTALL_LIBDIR}/cmake/headrace)

install(TARGETS headrace EXPORT headrace-targets)
install(TARGETS headrace_cli)
install(DIRECTORY include/headrace TYPE INCLUDE)
install(EXPORT headrace-targets NAMESPACE headrace:: DESTINATION ${config_dir})

configure_package_config_file(cmake/headrace-config.cmake.in headrace-config.cmake
                              INSTALL_DESTINATION ${config_dir})
write_basic_package_version_file(headrace-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/headrace-config.cmake
              ${PROJECT_BINARY_DIR}/headrace-config-version.cmake DESTINATION ${config_dir})

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/xfer)

install(TARGETS xfer EXPORT xfer-targets)
install(TARGETS xfer_command)
if(TARGET xfer-bench)
  install(TARGETS xfer-bench)
endif()
install(DIRECTORY include/xfer TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

# libxfer has no dependency that its users see, so the exported target is the whole package.
install(EXPORT xfer-targets NAMESPACE xfer:: FILE xfer-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(xfer-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/xfer-config-version.cmake DESTINATION ${package_dir})

# Relative to the .pc file, so that an installed tree can be moved.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/xfer.pc.in xfer.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/xfer.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(SKBUILD)
  # A wheel has the module and the command. auditwheel bundles the libraries that they need.
  install(TARGETS _native LIBRARY DESTINATION optstate)
  install(TARGETS optstate RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/optstate)
set_target_properties(optstate_shared PROPERTIES EXPORT_NAME optstate)
set_target_properties(optstate_static PROPERTIES EXPORT_NAME static)

install(TARGETS optstate)
install(TARGETS optstate_shared optstate_static EXPORT optstate)
install(DIRECTORY include/optstate TYPE INCLUDE)
install(EXPORT optstate NAMESPACE optstate:: FILE optstate-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(optstate-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/optstate-config-version.cmake DESTINATION ${package_folder})

# Relative to the file itself, so that it holds under `cmake --install --prefix` too.
file(RELATIVE_PATH pc_to_libdir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH pc_to_includedir ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(TRANSFORM dependency_libraries REPLACE "^.*/lib([^/]+)\\.(so|a)$" "\\1" OUTPUT_VARIABLE private_flags)
list(TRANSFORM private_flags PREPEND -l)
list(JOIN private_flags " " private_flags)
configure_file(cmake/optstate.pc.in optstate.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/optstate.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(FILES cli/optstate.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES cli/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME optstate)

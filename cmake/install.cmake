# Install rules and the .deb. Nothing that is installed names its prefix, so a tree can be moved.
# Components: runtime, development and data; `system` holds what only a package may put in place.
include(CMakePackageConfigHelpers)

install(TARGETS ferryd ferry RUNTIME COMPONENT runtime)
install(TARGETS tensorferry EXPORT tensorferry
        LIBRARY COMPONENT runtime NAMELINK_COMPONENT development
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY client/include/ TYPE INCLUDE COMPONENT development FILES_MATCHING PATTERN *.h)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
install(EXPORT tensorferry NAMESPACE tensorferry:: FILE tensorferry-config.cmake
        DESTINATION ${package_folder} COMPONENT development)
write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry-config-version.cmake
        DESTINATION ${package_folder} COMPONENT development)

file(RELATIVE_PATH pc_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
file(RELATIVE_PATH prefix_to_lib ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH prefix_to_include ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
string(REGEX REPLACE "/$" "" pc_to_prefix ${pc_to_prefix})
configure_file(cmake/tensorferry.pc.in tensorferry.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tensorferry.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig COMPONENT development)

install(DIRECTORY conf deploy DESTINATION ${CMAKE_INSTALL_DATADIR}/tensorferry COMPONENT data
        USE_SOURCE_PERMISSIONS)
install(DIRECTORY docs/ TYPE DOC COMPONENT data)

install(FILES deploy/systemd/ferryd.service DESTINATION /lib/systemd/system
        COMPONENT system EXCLUDE_FROM_ALL)
install(FILES deploy/systemd/tensorferry.sysusers DESTINATION lib/sysusers.d RENAME tensorferry.conf
        COMPONENT system EXCLUDE_FROM_ALL)
install(FILES conf/service.ini DESTINATION /etc/tensorferry RENAME ferryd.ini
        COMPONENT system EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The tensorferry maintainers")
set(CPACK_PACKAGE_DESCRIPTION
    "tensorferry moves tensors between processes and hosts, by shared memory
and libfabric. This package has the broker ferryd, the program ferry, and
the C library with its headers.")
set(CPACK_STRIP_FILES ON)
set(CPACK_COMPONENTS_ALL runtime development data system)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
# libfabric is loaded at run time, so dpkg-shlibdeps does not see it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libfabric1 (>= 1.17)")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(name conffiles postinst prerm)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_LIST_DIR}/debian/${name})
endforeach()
include(CPack)

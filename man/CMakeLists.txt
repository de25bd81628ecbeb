# ferryd.8 is written by hand. ferry prints its own page, and section 3 is made from the headers.
file(GLOB headers ${PROJECT_SOURCE_DIR}/client/include/*.h)
find_program(AWK NAMES mawk gawk awk REQUIRED)
add_custom_command(OUTPUT man3/tensorferry.3
  COMMAND ${CMAKE_COMMAND} -E rm -rf man3
  COMMAND ${CMAKE_COMMAND} -E make_directory man3
  COMMAND ${AWK} -v out=man3 -v version=${PROJECT_VERSION}
          -f ${CMAKE_CURRENT_SOURCE_DIR}/pages.awk ${headers}
  DEPENDS pages.awk ${headers}
  COMMENT "Making the man pages of the C API")
set(pages man3/tensorferry.3)

if(NOT CMAKE_CROSSCOMPILING)
  add_custom_command(OUTPUT ferry.1 COMMAND ferry --manual > ferry.1 DEPENDS ferry
    COMMENT "Making ferry.1")
  list(APPEND pages ferry.1)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ferry.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1
        COMPONENT data)
endif()
add_custom_target(man ALL DEPENDS ${pages})

install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/man3 DESTINATION ${CMAKE_INSTALL_MANDIR}
        COMPONENT data)
install(FILES ferryd.8 DESTINATION ${CMAKE_INSTALL_MANDIR}/man8
        COMPONENT data)

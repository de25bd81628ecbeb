ferry_add_test(links_test unit SOURCES links_test.c LIBRARIES ferry_daemon)
ferry_add_test(link_parts_test unit SOURCES link_parts_test.c LIBRARIES ferry_daemon)
target_compile_definitions(link_parts_test PRIVATE
                           TWO_SOCKETS="${CMAKE_CURRENT_SOURCE_DIR}/two_sockets.xml")

add_library(awkward_fabric MODULE awkward_fabric.c)
target_include_directories(awkward_fabric SYSTEM PRIVATE ${libfabric_INCLUDE_DIRS})
target_link_libraries(awkward_fabric PRIVATE ${libfabric_LDFLAGS} ${CMAKE_DL_LIBS})
add_dependencies(tests awkward_fabric)

if(FERRY_SANITIZE MATCHES thread)
  target_sources(links_test PRIVATE ../broker_races.c)
  target_link_options(links_test PRIVATE LINKER:--export-dynamic)
endif()

add_subdirectory(gpu)
add_subdirectory(params)

file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
add_library(tensorferry SHARED ${core_sources})
target_link_libraries(tensorferry PRIVATE ferry_common ferry_gpu ferry_params Threads::Threads m)
target_link_options(tensorferry PRIVATE
  -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libtensorferry.map -Wl,-Bsymbolic-functions
  -Wl,-z,nodelete)
set_target_properties(tensorferry PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libtensorferry.map)

add_subdirectory(gpu)

file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
add_library(tensorferry SHARED ${core_sources})
target_link_libraries(tensorferry PRIVATE ferry_common ferry_gpu Threads::Threads m)
target_link_options(tensorferry PRIVATE
  -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libtensorferry.map -Wl,-Bsymbolic-functions
  -Wl,-z,nodelete)
set_target_properties(tensorferry PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/libtensorferry.map)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/params/CMakeLists.txt)
  add_subdirectory(params)
  target_link_libraries(tensorferry PRIVATE ferry_params)
endif()

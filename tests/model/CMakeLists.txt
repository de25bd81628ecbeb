if(NOT FERRY_SANITIZE)
  add_test(NAME lane_model COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check)
  set_tests_properties(lane_model PROPERTIES LABELS model TIMEOUT 600)
endif()

ferry_add_test(wake_test unit SOURCES wake_test.c LIBRARIES ferry_common)

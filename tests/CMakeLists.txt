# Every unit/*_test.c and system/*_test.c is a cmocka program, labelled with its folder. The other
# .c files of a folder are its tests' shared support. A folder with a CMakeLists.txt looks after
# itself. Programs that must also pass under ThreadSanitizer are listed in `threaded_tests`.
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

set(threaded_tests params_test links_test copy_test threads_test)

add_custom_target(tests)
add_custom_target(threaded_tests)
if(FERRY_SANITIZE MATCHES thread)
  target_sources(ferryd PRIVATE broker_races.c)
  target_link_options(ferryd PRIVATE LINKER:--export-dynamic)
endif()

# ferry_add_test(NAME LABEL SOURCES ... LIBRARIES ...)
function(ferry_add_test name label)
  cmake_parse_arguments(PARSE_ARGV 2 test "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${test_SOURCES})
  target_link_libraries(${name} PRIVATE ${test_LIBRARIES} PkgConfig::cmocka PkgConfig::jansson
                                        Threads::Threads m)
  add_dependencies(tests ${name})
  if(name IN_LIST threaded_tests)
    add_dependencies(threaded_tests ${name})
    list(APPEND label threaded)
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS "${label}" TIMEOUT 600 SKIP_RETURN_CODE 77
                       ENVIRONMENT FERRY_BUILD=${PROJECT_BINARY_DIR})
endfunction()

function(add_test_folder folder)
  file(GLOB programs CONFIGURE_DEPENDS ${folder}/*_test.c)
  file(GLOB support CONFIGURE_DEPENDS ${folder}/*.c)
  list(FILTER support EXCLUDE REGEX "_test\\.c$")
  set(libraries ${ARGN})
  if(support)
    add_library(${folder}_support STATIC ${support})
    target_link_libraries(${folder}_support PUBLIC ${libraries} PkgConfig::cmocka
                                                   PkgConfig::jansson)
    set(libraries ${folder}_support)
  endif()
  foreach(program IN LISTS programs)
    cmake_path(GET program STEM name)
    ferry_add_test(${name} ${folder} SOURCES ${program} LIBRARIES ${libraries})
    if(folder STREQUAL system)
      add_dependencies(${name} ferryd)
    endif()
  endforeach()
endfunction()

add_test_folder(unit ferry_core ferry_common)
add_test_folder(system tensorferry)

# Unit tests of modules that those libraries do not hold.
target_link_libraries(loop_test PRIVATE ferry_daemon)
target_link_libraries(params_kernels_test PRIVATE ferry_params_kernels)
target_link_libraries(params_plan_test PRIVATE ferry_params tensorferry)
target_sources(copy_test PRIVATE ../client/core/copy_host.c ../client/core/copy_rows.c
                                 ../client/core/copy_threads.c)

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(folder IN LISTS folders)
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()

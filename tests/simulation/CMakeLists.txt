# The product once more, with a hook in every basic block. All keys hash alike, so that no path
# through the code depends on where malloc puts things.
file(GLOB product CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/common/*.c
     ${PROJECT_SOURCE_DIR}/broker/core/*.c ${PROJECT_SOURCE_DIR}/broker/core/*/*.c
     ${PROJECT_SOURCE_DIR}/client/core/*.c)
add_library(preemptible OBJECT ${product} ${PROJECT_SOURCE_DIR}/client/gpu/absent.c)
target_compile_options(preemptible PRIVATE -O1 -fsanitize-coverage=trace-pc -U_FORTIFY_SOURCE
                                           "-DHASH_FUNCTION(key,bytes,hash)=(hash)=0")
# These touch no shared memory, and their long loops would be most of the time.
foreach(source cells.c ranges.c text.c)
  set_source_files_properties(${PROJECT_SOURCE_DIR}/common/${source} PROPERTIES
                              COMPILE_OPTIONS -fno-sanitize-coverage=trace-pc)
endforeach()
set_target_properties(preemptible PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

ferry_add_test(simulation simulation LIBRARIES preemptible SOURCES
  gpu.c host.c invariants.c kernel.c network.c scheduler.c simulation.c
  ../chaos/cargo.c ../chaos/ledger.c ../chaos/workload.c)

target_link_options(simulation PRIVATE LINKER:-z,now) # or each seed binds its symbols anew

# Whatever these files define as __wrap_NAME takes the place of NAME.
foreach(source gpu.c invariants.c kernel.c)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${source})
  file(READ ${source} text)
  string(REGEX MATCHALL "__wrap_[a-z_]+" wrappers "${text}")
  list(TRANSFORM wrappers REPLACE "__wrap_" "LINKER:--wrap=")
  target_link_options(simulation PRIVATE ${wrappers})
endforeach()

ferry_add_test(chaos system SOURCES chaos.c cargo.c ledger.c workload.c LIBRARIES system_support)
add_dependencies(chaos ferryd)

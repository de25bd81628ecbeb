add_library(ferry_common STATIC cells.c dtype.c lane.c ranges.c skeleton.c text.c wire.c)

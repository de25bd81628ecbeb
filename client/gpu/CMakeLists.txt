add_library(ferry_gpu OBJECT absent.c)

add_library(ferry_safetensors STATIC format.c reader.c writer.c)
target_link_libraries(ferry_safetensors PUBLIC PkgConfig::jansson)
set_target_properties(ferry_safetensors PROPERTIES C_VISIBILITY_PRESET hidden)

add_executable(ferry
  main.c call.c help.c complete.c text.c table.c progress.c settings.c
  send.c model.c recv.c selection.c store.c)
target_link_libraries(ferry PRIVATE tensorferry ferry_safetensors Threads::Threads m)

add_executable(ferry
  main.c call.c help.c complete.c text.c table.c progress.c settings.c report.c
  send.c model.c recv.c selection.c store.c
  inspect.c purge.c stats.c top.c view.c ping.c
  bench.c partner.c limit.c
  doctor.c host.c
  params.c
  run.c launch.c node.c)
target_link_libraries(ferry PRIVATE tensorferry ferry_safetensors Threads::Threads m)

install(FILES completion/ferry.bash RENAME ferry
        DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
        COMPONENT data)
install(FILES completion/_ferry DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions
        COMPONENT data)
install(FILES completion/ferry.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d
        COMPONENT data)

add_library(ferry_core STATIC
  agenda.c core.c link.c pool.c query.c report.c stock.c
  edge/cargo.c edge/client.c edge/direct.c edge/fetch.c edge/inbound.c edge/outbound.c edge/plan.c
  edge/port.c edge/replica.c
  home/admission.c home/channel.c home/entry.c home/queue.c home/topic.c)
target_link_libraries(ferry_core PUBLIC ferry_common PkgConfig::jansson)

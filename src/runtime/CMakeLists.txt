tine_add_part(runtime
  SOURCES answer.c model.c placement.c prompt.c scheduler.c sequence.c settings.c speed_limit.c
    stops.c stream.c)

tine_add_part(base
  SOURCES error.c file.c floats.c gguf_name.c json.c memory.c store.c system.c text.c threads.c
  LIBRARIES PkgConfig::JSON_C PkgConfig::UTF8PROC)

tine_add_driver(tokenizer_driver driver.c)
target_link_options(tokenizer_driver PRIVATE LINKER:--wrap=calloc,--wrap=realloc)
tine_add_driver(tokenizer_speed ${PROJECT_SOURCE_DIR}/bench/tokenizer_speed.c)

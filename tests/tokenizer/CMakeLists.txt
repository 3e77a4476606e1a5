tine_add_driver(tokenizer_driver driver.c)
tine_add_driver(tokenizer_speed ${PROJECT_SOURCE_DIR}/bench/tokenizer_speed.c)

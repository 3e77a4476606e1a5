tine_add_driver(tokenizer_driver driver.c)

tine_add_part(models SOURCES blocks.c family.c gpt2.c llama.c loader.c rotary.c)

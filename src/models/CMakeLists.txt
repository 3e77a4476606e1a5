tine_add_part(models SOURCES blocks.c config.c experts.c family.c gemma.c gemma4.c gpt2.c gpt_oss.c
              llama.c loader.c mixture.c qwen3_5.c rotary.c two_way.c
              gemma_tower.c qwen_tower.c tower.c tower_blocks.c)

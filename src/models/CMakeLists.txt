tine_add_part(models
  SOURCES bert.c blocks.c config.c ending.c experts.c family.c gemma.c gemma4.c gemma_tower.c gpt2.c
    gpt_oss.c llama.c loader.c mixture.c modernbert.c qwen3_5.c qwen_tower.c rotary.c stages.c
    task_files.c tower.c tower_blocks.c two_way.c)

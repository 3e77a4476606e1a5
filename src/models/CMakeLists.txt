tine_add_part(models
  SOURCES bert.c blocks.c config.c ending.c experts.c family.c gemma.c gemma4.c gpt2.c gpt_oss.c
    llama.c loader.c mixture.c modernbert.c qwen3_5.c rotary.c stages.c task_files.c two_way.c)

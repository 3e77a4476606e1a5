tine_add_part(checkpoint SOURCES checkpoint.c fields.c safetensors.c tensors.c)
tine_add_part(gguf SOURCES gguf/config.c gguf/gguf.c gguf/header.c gguf/names.c gguf/tokenizer.c
  gguf/types.c gguf/view.c)

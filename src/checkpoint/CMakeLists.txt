tine_add_part(checkpoint SOURCES checkpoint.c fields.c pipeline.c safetensors.c tensors.c)
tine_add_part(gguf SOURCES gguf/config.c gguf/gguf.c gguf/header.c gguf/names.c gguf/rotary.c
  gguf/tokenizer.c gguf/types.c gguf/view.c gguf/writer.c)
tine_add_part(import
  SOURCES scheme.c import/bitsandbytes.c import/compressed.c import/fp8.c import/gptq.c
    import/importer.c import/mlx.c import/modelopt.c import/modules.c import/mxfp4.c import/packed.c
    import/scaled.c
  LIBRARIES PkgConfig::PCRE2)

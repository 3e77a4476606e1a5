tine_add_part(checkpoint SOURCES checkpoint.c fields.c safetensors.c tensors.c)

tine_add_part(runtime
  SOURCES answer.c batch.c batcher.c census.c fusions.c image_cache.c image_rows.c intake.c model.c
    offload.c packer.c page_pool.c passage.c passage_chat.c placeholders.c placement.c prefix_tree.c
    prompt.c prompt_images.c roster.c scheduler.c sequence.c session.c settings.c speed_limit.c
    stats.c stops.c store_plan.c stores.c stream.c transcript.c vision.c vision_plan.c
  LIBRARIES PkgConfig::XXHASH)

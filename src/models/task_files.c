/* Decides what a checkpoint is for and how it takes texts, as sentence-transformers would. */
#include "models/task_files.h"

#include <math.h>

#include "models/stages.h"

/* The prompt that Qwen3-Reranker was trained with. The system's message is its instruction. */
static const char qwen3_reranker_template[] =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}";

static bool is(const char *text, const char *other) {
    return strcmp(text, other) == 0;
}

static tn_fields top_fields(tn_loader *loader) {
    return tn_checkpoint_fields(loader->checkpoint, &loader->builder.failure);
}

static tn_fields side_fields(tn_loader *loader, const char *folder, const char *name) {
    return tn_checkpoint_side_fields(loader->checkpoint, folder, name, &loader->builder.failure);
}

/* With no modules.json, sentence-transformers reads none of its own files. */
static tn_fields model_settings(tn_loader *loader) {
    const tn_pipeline *pipeline = &loader->checkpoint->pipeline;
    return side_fields(loader, pipeline->count ? pipeline->folder : NULL,
                       "config_sentence_transformers.json");
}

static tn_fields transformer_settings(tn_loader *loader) {
    static const char *const names[] = {"sentence_bert_config.json", "sentence_roberta_config.json",
                                        "sentence_xlm-roberta_config.json"};
    const char *folder = loader->checkpoint->pipeline.stages[0].folder;
    tn_fields fields = {0};
    for (size_t i = 0; !fields.object && i < TN_COUNT(names); i++) {
        fields = side_fields(loader, folder, names[i]);
    }
    return fields;
}

/* The task */

static tn_ending ending_of_class(const tn_fields *config, const tn_family *family) {
    const tn_json *classes = tn_field_array(config, "architectures", TN_JSON_STRING);
    const char *name = classes && classes->count ? classes->items[0].string.data : "";
    const char *head = strstr(name, "For");
    if (head && is(head, "ForSequenceClassification")) {
        return TN_ENDING_CLASSIFIER;
    }
    const bool is_plain =
        !head ||
        (family->is_encoder ? is(head, "ForMaskedLM") || is(head, "ForPreTraining")
                            : is(head, "ForCausalLM") || is(head, "ForConditionalGeneration"));
    if (!is_plain) {
        tn_field_fail(config, TINE_UNSUPPORTED, "architectures",
                      "names %.100s, which does not generate text, embed it or score it", name);
    }
    return family->is_encoder ? TN_ENDING_POOLED : TN_ENDING_LOGITS;
}

/* Gives whether the pipeline's result is a score. */
static bool read_pipeline_ending(tn_loader *loader, const tn_family *family) {
    const tn_pipeline *pipeline = &loader->checkpoint->pipeline;
    const tn_fields model = model_settings(loader);
    const char *type = tn_field_string(&model, "model_type", "SentenceTransformer");
    if (!is(type, "SentenceTransformer") && !is(type, "CrossEncoder")) {
        tn_field_fail(&model, TINE_UNSUPPORTED, "model_type",
                      "\"%.100s\" is not supported; those that are: SentenceTransformer and "
                      "CrossEncoder",
                      type);
    }
    loader->ending = TN_ENDING_CLASSIFIER;
    if (pipeline->count > 1) {
        tn_read_pooling_stage(loader, &pipeline->stages[1]);
    }
    static const char *const fitting[] = {
        [TN_ENDING_POOLED] = "feature-extraction",
        [TN_ENDING_CLASSIFIER] = "sequence-classification",
        [TN_ENDING_ANSWERS] = "text-generation",
    };
    const tn_fields transformer = transformer_settings(loader);
    const char *stated = tn_field_string(&transformer, "transformer_task", fitting[loader->ending]);
    if (!is(stated, fitting[loader->ending])) {
        tn_field_fail(&transformer, TINE_UNSUPPORTED, "transformer_task",
                      "is \"%.100s\", but the modules in modules.json call for \"%s\"", stated,
                      fitting[loader->ending]);
    }
    const tn_fields list = {.file = pipeline->file, .failure = model.failure};
    const tn_fields config = top_fields(loader);
    if (loader->ending == TN_ENDING_ANSWERS && (family->is_encoder || pipeline->count > 2)) {
        tn_field_fail(&list, TINE_UNSUPPORTED, "LogitScore", "must end a decoder's pipeline");
    }
    if (pipeline->count == 1 && ending_of_class(&config, family) != TN_ENDING_CLASSIFIER) {
        tn_field_fail(&list, TINE_UNSUPPORTED, "Pooling",
                      "is missing, and the transformer is no sequence classifier");
    }
    return is(type, "CrossEncoder");
}

/* transformers leaves out a count of labels that is its default, 2. */
static void check_labels(const tn_fields *config) {
    const tn_fields names = tn_field_object(config, "id2label");
    const int32_t count = names.object ? (int32_t)names.object->count
                                       : tn_field_integer(config, "num_labels", 2, 1, INT32_MAX);
    if (count != 1) {
        tn_field_fail(config, TINE_UNSUPPORTED, names.object ? "id2label" : "num_labels",
                      "gives %d labels, but a reranker has one, and other classifiers are not "
                      "supported",
                      count);
    }
}

void tn_begin_task(tn_loader *loader, const tn_family *family) {
    const tn_fields config = top_fields(loader);
    tn_task *task = &loader->task;
    bool scores = false;
    if (loader->checkpoint->pipeline.count > 0) {
        scores = read_pipeline_ending(loader, family);
    } else {
        loader->ending = ending_of_class(&config, family);
        task->pooled = loader->ending == TN_ENDING_POOLED ? TN_POOL_MEAN : TN_POOL_FIRST;
    }
    if (!family->is_encoder && !tn_field_boolean(&config, "is_causal", true)) {
        tn_field_fail(&config, TINE_UNSUPPORTED, "is_causal",
                      "is false, so the model does not generate text; nor is a decoder that "
                      "attends both ways supported for another task");
    }
    if (loader->ending == TN_ENDING_LOGITS) {
        return;
    }
    task->kind =
        loader->ending == TN_ENDING_POOLED && !scores ? TN_TASK_EMBEDDING : TN_TASK_SCORING;
    task->two_way = family->is_encoder;
    task->trailing_token = TN_NONE;
    if (loader->ending == TN_ENDING_CLASSIFIER) {
        check_labels(&config);
        task->pooled = family->is_encoder ? TN_POOL_FIRST : TN_POOL_LAST;
    }
    if (loader->ending == TN_ENDING_CLASSIFIER && !family->is_encoder) {
        task->trailing_token =
            tn_field_integer(&loader->config, "pad_token_id", TN_NONE, TN_NONE, INT32_MAX);
    }
}

/* How it takes texts */

static void read_prompts(tn_task *task, const tn_fields *model) {
    const tn_fields prompts = tn_field_object(model, "prompts");
    task->prompts = prompts.object;
    for (uint32_t i = 0; prompts.object && i < prompts.object->count; i++) {
        tn_field_string(&prompts, prompts.object->keys[i].data, "");
    }
    const char *name = tn_field_string(model, "default_prompt_name", "");
    if (name[0] && !tn_field_is_set(&prompts, name) && !tn_field_is_null(&prompts, name)) {
        tn_field_fail(model, TINE_BAD_FILE, "default_prompt_name",
                      "is \"%.100s\", which is not among the prompts", name);
    }
    task->default_prompt = name[0] ? tn_field_string(&prompts, name, "") : "";
}

/* `known` ends with NULL. */
static void refuse_other_fields(const tn_fields *fields, const char *const *known) {
    for (uint32_t i = 0; fields->object && i < fields->object->count; i++) {
        const char *key = fields->object->keys[i].data;
        const char *const *name = known;
        while (*name && !is(*name, key)) {
            name++;
        }
        if (!*name && tn_field_is_set(fields, key)) {
            tn_field_fail(fields, TINE_UNSUPPORTED, key, "is a setting that is not supported");
        }
    }
}

/* Real configs say 1e30 for no limit. */
static double read_limit(const tn_fields *fields, const char *key, double fallback) {
    return tn_field_real(fields, key, fallback, 1, INFINITY);
}

/* Gives the limit on tokens, where `limit` is the tokenizer's own. */
static double read_transformer_settings(tn_task *task, const tn_fields *settings, double limit) {
    refuse_other_fields(settings,
                        (const char *[]){"max_seq_length", "do_lower_case", "transformer_task",
                                         "modality_config", "module_output_name", "unpad_inputs",
                                         "processing_kwargs", "model_args", "model_kwargs",
                                         "tokenizer_args", "processor_kwargs", "config_args",
                                         "config_kwargs", NULL});
    const tn_fields overrides =
        tn_field_object(settings, tn_field_spelling(settings, "config_kwargs", "config_args"));
    refuse_other_fields(&overrides, (const char *[]){"trust_remote_code", "use_cache", NULL});
    const tn_fields tokenizer = tn_field_object(
        settings, tn_field_spelling(settings, "processor_kwargs", "tokenizer_args"));
    refuse_other_fields(&tokenizer, (const char *[]){"model_max_length", "padding_side", "use_fast",
                                                     "trust_remote_code", NULL});
    const tn_fields processing = tn_field_object(settings, "processing_kwargs");
    refuse_other_fields(&processing,
                        (const char *[]){"text", "chat_template", "image", "audio", "video", NULL});
    const tn_fields text = tn_field_object(&processing, "text");
    refuse_other_fields(&text, (const char *[]){"max_length", "padding", NULL});
    const tn_fields chat = tn_field_object(&processing, "chat_template");
    refuse_other_fields(&chat, (const char *[]){"add_generation_prompt", NULL});

    task->adds_generation_prompt = tn_field_boolean(&chat, "add_generation_prompt", false);
    task->lower_case = tn_field_boolean(settings, "do_lower_case", false);
    limit = read_limit(settings, "max_seq_length", limit);
    return read_limit(&text, "max_length", read_limit(&tokenizer, "model_max_length", limit));
}

static void read_templating(tn_loader *loader, const tn_family *family, const tn_fields *settings) {
    tn_task *task = &loader->task;
    const tn_fields inputs = tn_field_object(settings, "modality_config");
    const bool scores = task->kind == TN_TASK_SCORING;
    task->needs_template = tn_field_is_set(&inputs, "message");
    task->templated = inputs.object ? task->needs_template : scores && !family->is_encoder;
    if (task->templated && scores && is(family->name, "qwen3")) {
        task->usual_template = qwen3_reranker_template;
    }
}

/* transformers hands a model segment ids only if its tokenizer says so. Before version 5 the plain
 * class did by default, and such models were trained with them. */
static bool ignores_segments(const tn_fields *tokenizer) {
    const tn_json *inputs = tn_field_array(tokenizer, "model_input_names", TN_JSON_STRING);
    for (uint32_t i = 0; inputs && i < inputs->count; i++) {
        if (tn_str_is(inputs->items[i].string, "token_type_ids")) {
            return false;
        }
    }
    const char *name = tn_field_string(tokenizer, "tokenizer_class", "");
    return inputs || is(name, "TokenizersBackend") || strstr(name, "Roberta");
}

static tn_activation read_score_activation(const tn_fields *model, const tn_fields *config) {
    const tn_fields nested = tn_field_object(config, "sentence_transformers");
    const char *key = "activation_fn";
    const tn_fields *source = tn_field_is_set(model, key)     ? model
                              : tn_field_is_set(&nested, key) ? &nested
                                                              : config;
    key = source == config ? "sbert_ce_default_activation_function" : key;
    const tn_activation activation = tn_read_torch_activation(source, key, TN_ACTIVATION_SIGMOID);
    if (activation != TN_ACTIVATION_NONE && activation != TN_ACTIVATION_SIGMOID &&
        activation != TN_ACTIVATION_SOFT_CAP) {
        tn_field_fail(source, TINE_UNSUPPORTED, key,
                      "\"%.100s\" is not supported for a score, as Identity, Sigmoid and Tanh are",
                      tn_field_string(source, key, ""));
    }
    return activation;
}

static void read_result(tn_loader *loader, const tn_fields *model) {
    tn_task *task = &loader->task;
    const tn_program *program = &loader->builder.program;
    task->result_width = program->values[program->result].width;
    if (task->kind == TN_TASK_EMBEDDING) {
        const int32_t cut = tn_field_integer(model, "truncate_dim", INT32_MAX, 1, INT32_MAX);
        task->width = TN_MIN(cut, task->result_width);
        return;
    }
    const tn_fields config = top_fields(loader);
    task->width = 1;
    task->activation = read_score_activation(model, &config);
    if (loader->ending == TN_ENDING_POOLED && task->result_width != 1) {
        tn_field_fail(model, TINE_UNSUPPORTED, "model_type",
                      "is CrossEncoder, but the modules make %d numbers and not one score",
                      task->result_width);
    }
}

void tn_finish_task(tn_loader *loader, const tn_family *family) {
    tn_task *task = &loader->task;
    tn_add_later_stages(loader);
    if (task->kind == TN_TASK_GENERATION || tn_builder_failed(&loader->builder)) {
        return;
    }
    const tn_fields model = model_settings(loader);
    read_result(loader, &model);
    read_prompts(task, &model);
    const tn_fields tokenizer =
        side_fields(loader, loader->checkpoint->folder, "tokenizer_config.json");
    const tn_fields settings = transformer_settings(loader);
    const char *limit_key = tn_field_spelling(&tokenizer, "max_len", "model_max_length");
    const double limit =
        read_transformer_settings(task, &settings, read_limit(&tokenizer, limit_key, INFINITY));
    task->max_tokens = (int32_t)fmin(limit, loader->context);
    task->vocabulary = loader->vocabulary;
    task->cuts_start = is(tn_field_string(&tokenizer, "truncation_side", "right"), "left");
    task->ignores_segments = task->lookups.segments < 2 || ignores_segments(&tokenizer);
    read_templating(loader, family, &settings);
}

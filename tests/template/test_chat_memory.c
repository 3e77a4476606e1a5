/* Loading and rendering with each of the library's allocations failing in turn. */
#include "support/failing_memory.h"
#include "support/scratch.h"
#include "text/template/chat.h"

static const char config[] =
    "{\"eos_token\": \"</s>\", \"chat_template\": \"{% for m in messages %}{{ m.content + "
    "eos_token }}{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}\"}";
static const char request_text[] =
    "{\"messages\": [{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"Hi\"}]},"
    "{\"role\": \"assistant\", \"tool_calls\": [{\"function\": {\"arguments\": "
    "\"{\\\"a\\\":1}\"}}]}]}";

static tine_status load_and_render(const char *folder, const tn_json *request) {
    tn_chat *chat = NULL;
    TN_TRY(tn_chat_load(&chat, folder, NULL));
    tn_chat_prompt prompt = {0};
    const tine_status status = tn_chat_render(&prompt, chat, request, NULL);
    if (status == TINE_OK) {
        assert_string_equal(prompt.text.data, "Hi</s></s>{\"a\": 1}");
    }
    tn_buffer_free(&prompt.text);
    tn_buffer_free(&prompt.from_message);
    tn_chat_free(chat);
    return status;
}

TEST(a_failed_allocation_is_reported) {
    tine_error error;
    const tn_path folder = scratch_new();
    scratch_write(&folder, "tokenizer_config.json", config);
    tn_arena arena = {0};
    const tn_json *request = NULL;
    require_ok(tn_json_parse(&request, &arena, tn_str_of(request_text), &error));

    allocations_left = -1;
    assert_int_equal(load_and_render(folder.text, request), TINE_OK);
    const long count = -1 - allocations_left;
    /* The long middle is the trial renders, which repeat the same calls. */
    for (long spared = 0; spared < count; spared += spared < 150 || count - spared < 150 ? 1 : 29) {
        allocations_left = spared;
        assert_int_equal(load_and_render(folder.text, request), TINE_OUT_OF_MEMORY);
    }
    tn_arena_free(&arena);
    scratch_remove(&folder);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_failed_allocation_is_reported)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

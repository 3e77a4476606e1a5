/* JSON, UTF-8, messages and the 16-bit formats. */
#include <math.h>

#include "base/floats.h"
#include "base/json.h"
#include "format/format.h"
#include "support/unit.h"

static const tn_json *parse(tn_arena *arena, const char *text) {
    const tn_json *root = NULL;
    tine_error error;
    require_ok(tn_json_parse(&root, arena, tn_str_of(text), &error));
    return root;
}

TEST(json_keeps_order_and_kinds) {
    tn_arena arena = {0};
    const tn_json *root =
        parse(&arena, "\xef\xbb\xbf{\"z\": 1.0,\r\n \"a\": 1, \"n\": null, \"e\": -Infinity}\r\n");
    assert_int_equal(root->count, 4);
    assert_string_equal(root->keys[0].data, "z");
    assert_int_equal(root->items[0].kind, TN_JSON_REAL);
    assert_int_equal(tn_json_get(root, "a")->kind, TN_JSON_INTEGER);
    assert_null(tn_json_get(root, "n"));
    assert_true(tn_json_get(root, "e")->real == -INFINITY);
    tn_arena_free(&arena);
}

TEST(json_keeps_nuls_in_keys_and_strings) {
    tn_arena arena = {0};
    const tn_json *root = parse(&arena, "{\"a\\u0000b\": \"\\u0000\", \"a\": \"\\\\u0000\"}");
    assert_int_equal(root->count, 2);
    assert_true(tn_str_equal(root->keys[0], (tn_str){"a\0b", 3}));
    assert_true(tn_str_equal(root->items[0].string, (tn_str){"\0", 1}));
    assert_string_equal(tn_json_get(root, "a")->string.data, "\\u0000");
    tn_arena_free(&arena);
}

TEST(json_keeps_every_digit) {
    tn_arena arena = {0};
    const tn_json *root = parse(&arena, "[1000000000000000019884624838656, -9223372036854775808,"
                                        " 0.12345678901234567890123, \"12345678901234567890\"]");
    assert_int_equal(root->items[0].kind, TN_JSON_BIG_INTEGER);
    assert_string_equal(root->items[0].string.data, "1000000000000000019884624838656");
    assert_true(root->items[1].kind == TN_JSON_INTEGER && root->items[1].integer == INT64_MIN);
    assert_true(root->items[2].real == 0.12345678901234567890123);
    assert_string_equal(root->items[3].string.data, "12345678901234567890");
    tn_arena_free(&arena);
}

TEST(json_names_what_is_wrong) {
    static char nested[50001];
    memset(nested, '[', sizeof nested - 1);
    const char *const cases[][2] = {
        {"{\n \"a\": 1,\n}", "line 3"}, {"{} x", "line 1"},    {"", "bad JSON"},
        {"{\"a\": \"b", "bad JSON"},    {"\"\x9f\"", "UTF-8"}, {"\xff\xfe{", "UTF-16"},
        {nested, "too deep"},
    };
    for (size_t i = 0; i < TN_COUNT(cases); i++) {
        tn_arena arena = {0};
        const tn_json *root = NULL;
        tine_error error;
        assert_int_equal(tn_json_parse(&root, &arena, tn_str_of(cases[i][0]), &error),
                         TINE_BAD_FILE);
        assert_contains(error.message, cases[i][1]);
        tn_arena_free(&arena);
    }
}

TEST(json_quotes_text) {
    tn_buffer out = {0};
    tn_json_quote(&out, (tn_str){"a\"/\n\0\xc3\xa9", 7});
    assert_string_equal(out.data, "\"a\\\"/\\n\\u0000\xc3\xa9\"");
    tn_buffer_free(&out);
}

TEST(messages_hold_no_control_characters) {
    tine_error error;
    tn_error_set(&error, TINE_BAD_FILE, "key %s", "\x1b[2J\xc3\xa9\n\xff");
    tn_error_prefix(&error, "file");
    assert_string_equal(error.message, "file: key ?[2J\xc3\xa9 ?");
}

/* Every finite number of a format against its definition, and every tie between neighbours. */
static void check_format(tn_format format, int fraction_bits, int bias, uint16_t infinity) {
    float previous = 0;
    for (uint16_t bits = 0; bits < infinity; bits++) {
        const int exponent = bits >> fraction_bits;
        const int fraction = bits % (1 << fraction_bits) + (exponent ? 1 << fraction_bits : 0);
        const float value = ldexpf((float)fraction, TN_MAX(exponent, 1) - bias - fraction_bits);
        const uint16_t stored[2] = {bits, bits | 0x8000};
        float decoded[2];
        tn_format_decode(decoded, stored, 2, format);
        assert_true(decoded[0] == value && decoded[1] == -value);

        const float tie = previous + (value - previous) / 2;
        const float inputs[] = {value, -value, tie, nextafterf(tie, value)};
        const uint16_t expected[] = {bits, bits | 0x8000, bits & ~1, bits};
        uint16_t encoded[4];
        tn_format_encode(encoded, inputs, 4, format);
        assert_memory_equal(encoded, expected, sizeof expected);
        previous = value;
    }
    float special[] = {INFINITY, NAN};
    uint16_t encoded[2];
    tn_format_encode(encoded, special, 2, format);
    tn_format_decode(special, encoded, 2, format);
    assert_true(encoded[0] == infinity && isinf(special[0]) && isnan(special[1]));
}

TEST(halves_follow_their_definitions) {
    check_format(TN_F16, 10, 15, 0x7c00);
    check_format(TN_BF16, 7, 127, 0x7f80);
}

static void check_printed(tn_buffer *text, float number) {
    tn_buffer_truncate(text, 0);
    tn_append_floats(text, &number, 1);
    char *end = NULL;
    if (strtof(text->data, &end) != number || *end || !strpbrk(text->data, ".e")) {
        fail_msg("%.9g is written as %s", number, text->data);
    }
}

TEST(printed_floats_read_back_the_same) {
    tn_buffer text = {0};
    tn_append_floats(&text, (float[]){0, 1, -0.5f, 0.015625f, 12, 0x1p-30f}, 6);
    assert_string_equal(text.data, "0.0,1.0,-0.5,0.015625,12.0,9.31322575e-10");
    for (uint32_t bits = 0; bits < 0x7f800000; bits += 40009) {
        float number = 0;
        memcpy(&number, &bits, sizeof number);
        check_printed(&text, bits % 2 ? -number : number);
    }
    for (int power = -9; power < 11; power++) {
        const float edge = (float)pow(10, power);
        check_printed(&text, nextafterf(edge, 0));
        check_printed(&text, edge);
        check_printed(&text, nextafterf(edge, INFINITY));
    }
    tn_buffer_free(&text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(json_keeps_order_and_kinds),
        cmocka_unit_test(json_keeps_nuls_in_keys_and_strings),
        cmocka_unit_test(json_keeps_every_digit),
        cmocka_unit_test(json_names_what_is_wrong),
        cmocka_unit_test(json_quotes_text),
        cmocka_unit_test(printed_floats_read_back_the_same),
        cmocka_unit_test(messages_hold_no_control_characters),
        cmocka_unit_test(halves_follow_their_definitions),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

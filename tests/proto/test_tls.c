/* Both ends of TLS in one process, with a wire between them that can change a byte; and invitations. */
#include "proto/invitation.h"
#include "proto/tls.h"
#include "tests/check.h"

#define WORDS "the quick brown fox"
#define UNTOUCHED SIZE_MAX

static const struct dsp_key job = {.bytes = {1}};

struct talk {
    size_t bytes;           /* On the wire, both ways. */
    char heard[2][64];      /* By the server, and by the client. */
    struct dsp_error error; /* The first. */
    uint64_t invitation;    /* That the server saw. */
    bool was_readable;
};

/* Each end says the words as soon as it can. */
static struct talk talk(const struct dsp_key *clients, size_t changed_at)
{
    struct dsp_tls *ends[] = {dsp_tls_open(false, &job), dsp_tls_open(true, clients)};
    struct talk t = {0};
    bool has_spoken[2] = {false, false};
    for (size_t turn = 1; turn < 7 && t.error.code == DSP_OK; turn++) {
        size_t side = turn % 2, size;
        dsp_tls_read(ends[side], (uint8_t *)t.heard[side], sizeof t.heard[side] - 1, &size, &t.error);
        bool speaks = t.error.code == DSP_OK && dsp_tls_is_established(ends[side]) && !has_spoken[side];
        DSP_AUTOFREE uint8_t *wire =
            dsp_tls_seal(ends[side], (const uint8_t *)WORDS, speaks ? strlen(WORDS) : 0, &size);
        has_spoken[side] |= speaks;
        t.was_readable |= size > 0 && memmem(wire, size, "quick", strlen("quick"));
        if (changed_at - t.bytes < size)
            wire[changed_at - t.bytes] ^= 1;
        t.bytes += size;
        if (size > 0)
            dsp_tls_feed(ends[!side], wire, size);
    }
    t.invitation = dsp_tls_invitation(ends[0]);
    dsp_tls_close(ends[0]);
    dsp_tls_close(ends[1]);
    return t;
}

TEST(the_jobs_key_and_its_invitations_open_a_connection)
{
    for (uint64_t number = 0; number < 3; number++) {
        struct dsp_key key = dsp_key_of_invitation(&job, number << 62);
        struct talk t = talk(&key, UNTOUCHED);
        assert_string_equal(t.heard[0], WORDS);
        assert_string_equal(t.heard[1], WORDS);
        assert_int_equal(t.invitation, number << 62);
        assert_false(t.was_readable);
    }
}

TEST(an_invitations_key_does_not_pass_for_the_jobs_or_for_anothers)
{
    for (uint64_t claimed = 0; claimed < 2; claimed++) {
        struct dsp_key key = dsp_key_of_invitation(&job, 5);
        key.invitation = claimed;
        struct talk t = talk(&key, UNTOUCHED);
        assert_int_equal(t.error.code, DSP_ERR_KEY);
        assert_string_equal(t.heard[0], "");
    }
}

/* TLS leaves only the version in the headers of its first two records unchecked. */
TEST(no_changed_byte_gets_other_words_through)
{
    size_t bytes = talk(&job, UNTOUCHED).bytes, unnoticed = 0;
    for (size_t at = 0; at < bytes; at++) {
        struct talk t = talk(&job, at);
        for (size_t side = 0; side < 2; side++)
            assert_true(!t.heard[side][0] || strcmp(t.heard[side], WORDS) == 0);
        unnoticed += t.heard[0][0] && t.heard[1][0];
    }
    assert_in_range(unnoticed, 0, 4);
}

TEST(an_invitation_is_read_back_and_no_changed_or_missing_character_is)
{
    struct dsp_key key = dsp_key_of_invitation(&job, 5);
    DSP_AUTOFREE char *line = dsp_invitation_format(&key, "head.example:29500");
    struct dsp_invitation read;
    struct dsp_error err;
    assert_ok(dsp_invitation_parse(line, &read, &err), &err);
    assert_memory_equal(&read.key, &key, sizeof key);
    assert_string_equal(read.address, "head.example:29500");
    for (char *c = line; *c; c++) {
        char kept = *c;
        const char others[] = {kept == 'A' ? 'B' : 'A', '\0'};
        for (size_t i = 0; i < sizeof others; i++) {
            *c = others[i];
            assert_int_equal(dsp_invitation_parse(line, &read, &err), DSP_ERR_INPUT);
        }
        *c = kept;
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_jobs_key_and_its_invitations_open_a_connection),
        cmocka_unit_test(an_invitations_key_does_not_pass_for_the_jobs_or_for_anothers),
        cmocka_unit_test(no_changed_byte_gets_other_words_through),
        cmocka_unit_test(an_invitation_is_read_back_and_no_changed_or_missing_character_is),
    };
    return cmocka_run_group_tests_name("tls", tests, NULL, NULL);
}

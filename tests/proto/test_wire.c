/* Frames, packet headers and manifests: all that is read from a peer. */
#include <stdlib.h>

#include "common/random.h"
#include "proto/packet.h"
#include "proto/slice.h"
#include "tests/check.h"

static void feed(struct dsp_decoder *d, const uint8_t *bytes, size_t size)
{
    size_t room;
    uint8_t *space = dsp_decoder_space(d, &room);
    require(room >= size, "the decoder has room for %zu bytes only", room);
    memcpy(space, bytes, size);
    d->end += size;
}

TEST(frames_survive_being_cut_anywhere)
{
    Dsp__Lease lease = DSP__LEASE__INIT;
    lease.n_samples = 3;
    lease.samples = (uint32_t[]){7, 0, 4000000000U};
    size_t size, frames = 0;
    uint8_t *bytes =
        dsp_frame_encode(DSP_FRAME(LEASE, lease, &lease), &(struct dsp_stamp){1, 2, 3, UINT64_MAX}, &size);
    struct dsp_decoder decoder = {0};
    for (size_t i = 0; i < 3 * size; i++) {
        Dsp__Frame *frame;
        struct dsp_error err;
        feed(&decoder, &bytes[i % size], 1);
        assert_ok(dsp_decoder_next(&decoder, DSP_FRAME_LIMIT, &frame, &err), &err);
        assert_int_equal(frame != NULL, (i + 1) % size == 0);
        if (frame) {
            struct dsp_stamp stamp = dsp_frame_stamp(frame);
            assert_true(stamp.incarnation == 1 && stamp.step == 2 && stamp.attempt == 3 &&
                        stamp.credential == UINT64_MAX);
            assert_memory_equal(frame->lease->samples, lease.samples, 3 * sizeof(uint32_t));
            frames++;
        }
        dsp_message_free(frame);
    }
    assert_int_equal(frames, 3);
    dsp_decoder_free(&decoder);
    free(bytes);
}

TEST(a_size_is_checked_at_once_and_reserves_nothing)
{
    for (uint32_t size = DSP_FRAME_LIMIT; size <= DSP_FRAME_LIMIT + 1; size++) {
        struct dsp_decoder decoder = {0};
        Dsp__Frame *frame;
        struct dsp_error err;
        feed(&decoder, (uint8_t *)&size, sizeof size);
        assert_int_equal(dsp_decoder_next(&decoder, DSP_FRAME_LIMIT, &frame, &err),
                         size > DSP_FRAME_LIMIT ? DSP_ERR_PROTOCOL : DSP_OK);
        assert_in_range(decoder.capacity, 1, 16384);
        dsp_decoder_free(&decoder);
    }
}

TEST(a_packet_header_round_trips_and_nothing_else_passes)
{
    struct dsp_packet sent = {DSP_PACKET_PUSH, {1, 2, 3, 4}, 5, DSP_F16, 6.5F, 7, {8}, 9}, got;
    uint8_t bytes[DSP_PACKET_SIZE + 1] = {0};
    dsp_packet_encode(&sent, bytes);
    assert_true(dsp_packet_decode(&got, bytes, DSP_PACKET_SIZE));
    assert_true(got.kind == DSP_PACKET_PUSH && got.shard == 9 && got.chunk == 5 && got.type == DSP_F16 &&
                got.scale == 6.5F && got.serial == 7 && got.have_version == 8);
    assert_true(got.stamp.incarnation == 1 && got.stamp.step == 2 && got.stamp.attempt == 3 &&
                got.stamp.credential == 4);
    assert_false(dsp_packet_decode(&got, bytes, DSP_PACKET_SIZE - 1));
    assert_false(dsp_packet_decode(&got, bytes, DSP_PACKET_SIZE + 1));
    for (int field = 0; field < 2; field++) {
        struct dsp_packet bad = {.kind = field ? DSP_PACKET_PULL : DSP_PACKET_FETCH + 1,
                                 .type = field ? DSP_F16 + 1 : DSP_F32};
        dsp_packet_encode(&bad, bytes);
        assert_false(dsp_packet_decode(&got, bytes, DSP_PACKET_SIZE));
    }
}

TEST(a_manifest_is_laid_out_or_refused_with_the_tensor_named)
{
    static const struct {
        const char *name;
        uint64_t shape[9];
        size_t rank;
        uint32_t group;
        const char *fault;
    } rows[] = {
        {"b", {3, 6}, 2, 0, NULL},
        {"a", {1}, 1, 0, "tensor 1, 'a': an earlier tensor has that name"},
        {"b\n", {1}, 1, 0, "'b\\x0a': that is no name"},
        {"b", {1}, 1, 1, "it is in group 1, and the model has 1"},
        {"b", {0}, 9, 0, "it has 9 dimensions"},
        {"b", {UINT64_C(1) << 32, UINT64_C(1) << 32}, 2, 0, "it has more than"},
    };
    for (size_t i = 0; i < DSP_COUNT_OF(rows); i++) {
        Dsp__Tensor scalar = {.name = "a"};
        Dsp__Tensor second = {.name = (char *)rows[i].name,
                              .n_shape = rows[i].rank,
                              .shape = (uint64_t *)rows[i].shape,
                              .group = rows[i].group};
        Dsp__Manifest manifest = {
            .n_tensors = 2, .tensors = (Dsp__Tensor *[]){&scalar, &second}, .n_groups = 1};
        struct dsp_layout layout = {0};
        struct dsp_error err = {.code = DSP_OK};
        dsp_layout_make(&layout, &manifest, &err);
        if (rows[i].fault)
            assert_contains(err.text, rows[i].fault);
        else
            assert_true(layout.count == 48 && layout.parameter_count == 19 && layout.tensors[1].offset == 16);
        free(layout.tensors);
    }
}

/* Walks the vector, and expects each stripe to be made of its owner's next chunks. */
static void check_cut(const struct dsp_layout *layout, size_t shard_count, enum dsp_dtype type)
{
    struct dsp_slice any = dsp_layout_slice(layout, 0, shard_count);
    size_t chunks[40] = {0}, elements[40] = {0}, least = SIZE_MAX, most = 0;
    for (size_t at = 0; at < layout->count;) {
        size_t shard = dsp_slice_owner(&any, at);
        struct dsp_slice slice = dsp_slice_of(any, shard);
        struct dsp_stretch chunk = dsp_slice_chunk(&slice, type, chunks[shard]++),
                           rest = dsp_vector_stretch(&any, at);
        require(chunk.in_vector == at && chunk.in_slice == elements[shard] &&
                    rest.in_slice == chunk.in_slice && chunk.count > 0 && chunk.count <= rest.count &&
                    chunk.count * dsp_dtype_size(type) <= DSP_CHUNK_BYTES,
                "%zu elements on %zu shards go wrong at %zu", layout->count, shard_count, at);
        at += chunk.count;
        elements[shard] += chunk.count;
    }
    for (size_t shard = 0; shard < shard_count; shard++) {
        struct dsp_slice slice = dsp_slice_of(any, shard);
        assert_true(slice.count > 0 && slice.count == elements[shard] &&
                    chunks[shard] == dsp_slice_chunks(&slice, type));
        assert_true(dsp_ceil_div(slice.count, slice.stripe) <= DSP_MAX_STRIPES);
        least = DSP_MIN(least, slice.count);
        most = DSP_MAX(most, slice.count);
    }
    assert_true(most - least <= any.stripe && dsp_slice_of(any, shard_count).count == 0);
    assert_true(shard_count == 1 || !layout->norm_block || any.stripe % layout->norm_block == 0);
}

TEST(the_chunks_of_all_slices_are_the_vector_once)
{
    uint64_t dice = 1;
    for (int i = 0; i < 2000; i++) {
        struct dsp_layout layout = {.count =
                                        DSP_TENSOR_ALIGN * (1 + dsp_random(&dice) % ((size_t)1 << i % 25))};
        if (i % 2)
            dsp_layout_cut_norm_blocks(&layout);
        size_t shard_count = 1 + dsp_random(&dice) % 40;
        check_cut(&layout, DSP_MIN(shard_count, dsp_layout_most_shards(&layout)),
                  i % 2 ? DSP_BINNED : DSP_F32);
    }
    struct dsp_slice large = dsp_layout_slice(&(struct dsp_layout){.count = 1300000000}, 7, 8);
    assert_in_range(large.count / large.stripe, 16, 17);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frames_survive_being_cut_anywhere),
        cmocka_unit_test(a_size_is_checked_at_once_and_reserves_nothing),
        cmocka_unit_test(a_packet_header_round_trips_and_nothing_else_passes),
        cmocka_unit_test(a_manifest_is_laid_out_or_refused_with_the_tensor_named),
        cmocka_unit_test(the_chunks_of_all_slices_are_the_vector_once),
    };
    return cmocka_run_group_tests_name("wire", tests, NULL, NULL);
}

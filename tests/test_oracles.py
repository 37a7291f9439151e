"""What the fixtures do not cover, against transformers itself: Granite, YaRN, Qwen3.6's MTP layer and the sampler."""

import heapq

import numpy as np
import pytest
import torch
import transformers
from devices import row_errors
from test_convert import MODELS, edit_config, edit_weights
from transformers.modeling_layers import MtpModel

import strata_nb as strata
from strata_nb.weights.convert import convert
from strata_nb.weights.hub import DEFAULT_MODEL

TOKENS = np.random.default_rng(0).integers(256, size=96)
TRAINED = 32
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": TRAINED}


def randomised(model):
    """A fresh model has zeros in its norms, and weights too small for any layer to matter."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
        else:
            parameter.data = torch.randn_like(parameter) * parameter.shape[-1] ** -0.5
    return model.eval().requires_grad_(False)


def tiny(architecture, rope=None, **changes):
    kind, config = MODELS[architecture]
    rope = config.get("rope_parameters", {"rope_type": "default"}) | {"rope_theta": 1e4} | (rope or {})
    return randomised(kind(kind.config_class(**config | changes | {"rope_parameters": rope})))


def load_converted(folder, **settings):
    convert(folder, folder / "model.gguf", "F32")
    return strata.load(folder / "model.gguf", device="cpu", pool_workers=1, **settings)


def logits_of(model):
    return model(torch.from_numpy(TOKENS)[None]).logits[0]


def assert_close(found, expected):
    errors = row_errors(found, expected)
    assert errors.median() < 0.001 and errors.quantile(0.9) < 0.003


def test_granitemoe(tmp_path):
    model = tiny("granitemoe", attention_multiplier=0.25)
    model.save_pretrained(tmp_path)
    with load_converted(tmp_path) as engine:
        for window in (None, 1, 7):
            assert_close(engine.logits(TOKENS, window), logits_of(model))


@pytest.mark.parametrize("stated", [False, True], ids=["by context", "in the file"])
@pytest.mark.parametrize("architecture", ["granitemoe", "qwen35moe", "qwen4exp"])
def test_yarn(tmp_path, architecture, stated):
    plain = tiny(architecture, max_position_embeddings=TRAINED)
    stretched = tiny(architecture, YARN, max_position_embeddings=4 * TRAINED)
    expected = logits_of(stretched)
    assert row_errors(logits_of(plain), expected).median() > 0.01
    (stretched if stated else plain).save_pretrained(tmp_path)
    with load_converted(tmp_path, context=len(TOKENS) if stated else 4 * TRAINED) as engine:
        for window in (None, 7):
            assert_close(engine.logits(TOKENS, window), expected)


def test_yarn_in_the_spelling_of_qwens_model_cards(tmp_path):
    stretched = tiny("granitemoe", YARN, max_position_embeddings=4 * TRAINED)
    stretched.save_pretrained(tmp_path)
    old = {"rope_parameters": None, "rope_theta": 1e4, "max_position_embeddings": TRAINED}
    edit_config(tmp_path, lambda config: config | old | {"rope_scaling": {"type": "yarn", "factor": 4}})
    with load_converted(tmp_path, context=len(TOKENS)) as engine:
        assert_close(engine.logits(TOKENS), logits_of(stretched))


def test_the_mtp_layer_of_qwen36(tmp_path):
    model = tiny("qwen35moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    drafter = MtpModel(model, 1)
    names = {"mtp_block": "layers.0", "eh_proj": "fc", "post_norm": "norm"}
    names |= {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    own = {
        f"mtp.{names[part]}.{name}": weights
        for part, module in randomised(drafter.layers[0]).named_children()
        for name, weights in module.state_dict().items()
    }
    edit_weights(tmp_path, lambda weights: weights | own)
    ids = torch.from_numpy(TOKENS)[None]
    states, positions = model.model(ids).last_hidden_state[:, :-1], torch.arange(1, len(TOKENS))[None]
    expected = model.lm_head(drafter.forward_layer(0, states, positions, None, input_ids=ids[:, 1:]))[0]
    with load_converted(tmp_path) as engine:
        assert_close(engine.draft_logits(TOKENS), expected)
        assert_close(engine.logits(TOKENS), logits_of(model))


PROMPT = TOKENS[:12].tolist()
FILTERS = {"temperature": 0.7, "top_k": 12, "top_p": 0.85, "min_p": 0.1}
PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its logits are spread widely enough for each filter to bite, and are scaled, which the sampler must undo."""
    folder = tmp_path_factory.mktemp("sampler")
    tiny("granitemoe", logits_scaling=0.6, tie_word_embeddings=False).save_pretrained(folder)
    with load_converted(folder, context=128, spec=1) as engine:
        yield engine


def processed(engine, prompt, reply, presence_penalty=0, frequency_penalty=0, **options):
    """The scores that each token of a reply was drawn from. transformers lacks two penalties: they are OpenAI's."""
    text, rows = torch.tensor(prompt + reply), []
    for end, scores in enumerate(engine.logits(text, window=8)[len(prompt) - 1 : -1, None], len(prompt)):
        counts = text[len(prompt) : end].bincount(minlength=scores.shape[1])
        for name, processor in PROCESSORS.items():
            if options.get(name):
                scores = processor(options[name])(text[None, :end], scores)
            if name == "repetition_penalty":
                scores = scores - presence_penalty * (counts > 0) - frequency_penalty * counts
        rows.append(scores[0])
    return torch.stack(rows)


@pytest.mark.parametrize(
    "penalties",
    [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.6},
        {"presence_penalty": -1.0},
        {"repetition_penalty": 0.7, "presence_penalty": -1.0, "frequency_penalty": 0.4},
    ],
    ids=str,
)
def test_penalties(engine, penalties):
    reply = engine.generate(PROMPT, 100, temperature=0, **penalties).tokens
    assert reply == processed(engine, PROMPT, reply, **penalties).argmax(1).tolist()
    assert reply != engine.generate(PROMPT, 100, temperature=0).tokens


def assert_drawn_from(probabilities, tokens):
    """Each row has its own distribution, so we test the draws' randomised quantiles, which must be uniform."""
    drawn = probabilities.gather(1, tokens[:, None])
    assert drawn.min() > 0
    jitter = torch.rand(drawn.shape, generator=torch.Generator().manual_seed(0))
    likelier, equal = ((probabilities * rows).sum(1, True) for rows in (probabilities > drawn, probabilities == drawn))
    counts, expected = (likelier + jitter * equal).histc(20, 0, 1), len(tokens) / 20
    assert ((counts - expected) ** 2 / expected).sum() < 43.8  # chi-squared with 19 degrees of freedom, p = 0.001


def draws(engine, seeds, prompt=PROMPT, **options):
    replies = [engine.generate(prompt, 100, seed=seed, ignore_eos=True, **options) for seed in range(seeds)]
    probabilities = torch.cat([processed(engine, prompt, reply.tokens, **options) for reply in replies]).softmax(1)
    return probabilities, torch.tensor([reply.tokens for reply in replies]).flatten(), replies


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1.5}, {"top_k": 3}, {"top_p": 0.4}, {"min_p": 0.3}, FILTERS | {"repetition_penalty": 1.3}],
    ids=str,
)
def test_filters(engine, options):
    probabilities, tokens, _ = draws(engine, 6, **{"temperature": 1.0} | options)
    assert_drawn_from(probabilities, tokens)
    least = probabilities.where(probabilities > 0, 1).argmin(1)
    assert options.keys() == {"temperature"} or (tokens == least).any()  # the last token that a filter keeps


def test_sampled_text_with_drafts_keeps_the_distribution(engine):
    """The drafter guesses the likeliest token, so a rule that favoured drafts would sharpen the distribution."""
    with strata.load(engine.path, device="cpu", pool_workers=1, context=128, spec=1) as helper:
        engine.tune(spec=4, drafter=lambda tokens, count: helper.generate(tokens, count, temperature=0).tokens)
        probabilities, tokens, replies = draws(engine, 12, **FILTERS)
    engine.tune(spec=1, drafter="auto")
    assert_drawn_from(probabilities, tokens)
    assert all(0 < reply.stats.accepted < reply.stats.drafted for reply in replies)
    with pytest.raises(AssertionError):  # the test can see a temperature that is off by a third
        assert_drawn_from((probabilities.log() * 1.5).softmax(1), tokens)


def test_a_trained_mtp_layers_drafts_are_accepted_and_keep_the_distribution():
    with strata.load("pocket", device="cpu", pool_workers=1, context=128, spec=4, drafter="mtp") as engine:
        prompt = engine.tokenizer.encode("class Stack:\n    def __init__(self")
        probabilities, tokens, replies = draws(engine, 6, prompt, **FILTERS)
    assert_drawn_from(probabilities, tokens)
    assert sum(reply.stats.accepted for reply in replies) > 0.2 * sum(reply.stats.drafted for reply in replies) > 0


def test_granite_at_q8_0_on_real_text():
    """benchmarks/granite.py does this at length."""
    with strata.load(context=256) as engine:
        ids = engine.tokenizer.encode(heapq.__about__)[:128]
        found = engine.logits(ids).log_softmax(1)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32).requires_grad_(False)
    expected = oracle(torch.tensor([ids])).logits[0].log_softmax(1)
    assert torch.nn.functional.kl_div(found, expected, reduction="batchmean", log_target=True) < 0.02

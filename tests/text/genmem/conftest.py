import pytest

from memarch.text.genmem.addresses import AddressSpace
from memarch.text.genmem.generated import generate_stream
from tests.text.genmem.making import LEVELS, SMALL_STREAM, save_model


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("genmem-models")
    return {k: save_model(folder / k, k) for k in ("t5", "llama", "encoder", "reranker")}


@pytest.fixture(params=["t5", "llama"])
def policy(request, models):
    from memarch.text.genmem.policy import PolicyModel

    return PolicyModel(models[request.param], AddressSpace(LEVELS), "cpu")


@pytest.fixture(scope="session")
def stream():
    return generate_stream(SMALL_STREAM, seed=0)


@pytest.fixture(scope="session")
def first(stream):
    from memarch.text.genmem.codebook import FirstBank

    ids = [experience.id for experience in stream.experiences]
    return FirstBank(stream.experiences, {k: (n % 4, n // 4, n % 2) for n, k in enumerate(ids)})

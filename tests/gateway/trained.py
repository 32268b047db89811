"""From a gateway's records to the trainer's batch, with no option set but those given."""

from rollfit.training import BatchOptions, Client
from tests.support import marked_model
from tests.support.servers import MODEL
from tests.training.records import rows


def batch_of(agent, *rollouts, **options):
    for number, name in enumerate(rollouts):
        agent.finish(name, reward=number, group_id="g", step=0).raise_for_status()
    with Client(agent.url) as client:
        sizes = {"max_prompt_tokens": 256, "max_response_tokens": 256}
        return client.batch(0, BatchOptions(**sizes, **options))


def trained_ids(batch):
    """Of each row."""
    return [
        [token for token, has_loss in zip(response, mask, strict=True) if has_loss]
        for _, response, mask in rows(batch)
    ]


def notes(agent):
    return [call["notes"] for call in agent.calls()]


def list_marked_model(fake, folder, **options):
    root = marked_model.write(folder, **options)
    fake.configure(models=[{"id": MODEL, "root": str(root), "max_model_len": 256}])

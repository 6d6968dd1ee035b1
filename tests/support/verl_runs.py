"""Runs stock verl on a CPU, in a process of its own with .venv-verl on its path."""

from pathlib import Path

from support.job_server import JobServer


def model_config(family="llama", **sizes):
    """A small model whose sizes divide evenly over few numbers of ranks."""
    config = {"model_type": family, "num_hidden_layers": 2, "hidden_size": 14, "intermediate_size": 19}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 6, "vocab_size": 37}
    config |= {"max_position_embeddings": 32, "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": 2}
    return config | sizes


class Verl(JobServer):
    """`with Verl() as verl: verl.run(config, 2, [("load", folder), ("dump", file), ("train", 2)], strategy="fsdp2")`"""

    def __init__(self):
        super().__init__(Path(__file__).with_name("verl_job.py"), ".venv-verl")

    def run(self, config, ranks, actions, *, model=None, optimizer=None, checkpoint=None, **engine):
        """Builds verl's FSDP engine around a random model of that config.json, and returns what each action gave.

        An action is the name of a method of verl_job.Rank, and its arguments; paths are absolute. The keywords are
        those of verl's configs of the model, the optimizer, the checkpoint and the engine.
        """
        settings = {"model": model or {}, "optimizer": optimizer or {}, "checkpoint": checkpoint or {}}
        return self.submit(ranks, config=config, actions=actions, engine=engine, **settings)

    def merge(self, folder, target):
        """verl's model merger."""
        self.submit(1, merged=(str(folder), str(target)))

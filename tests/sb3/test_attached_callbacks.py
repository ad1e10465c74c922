import json
import zipfile

from stable_baselines3.common.callbacks import ConvertCallback

from sb3_dtqn.sb3.callbacks import attach_callbacks
from tests.helpers import small


def test_learn_asks_init_callback_and_save_asks_excluded_save_params():
    model, calls = small(), []
    attach_callbacks(model, [ConvertCallback(lambda *_: calls.append("attached") or True)])
    model.learn(4, [ConvertCallback(lambda *_: calls.append("given") or True)]).save("model")
    assert calls == ["attached", "given"] * 4
    assert (
        not {"_init_callback", "_excluded_save_params"} & json.loads(zipfile.ZipFile("model.zip").read("data")).keys()
    )

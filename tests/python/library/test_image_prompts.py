"""Images in LLM.chat and LLM.generate, in vLLM's shapes, with the command as the oracle."""

import pytest
from forerun import LLM, Error, SamplingParams
from vision_models import file_of, picture, save_vision_model, turn


def test_chat_and_generate_read_images(forerun, tmp_path):
    save_vision_model(tmp_path, "smolvlm")
    image, settings = picture(1), {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
    [expected] = forerun.answers(tmp_path, [{"messages": [turn(image, "Hi")]} | settings], "--device", "cpu")
    llm, params = LLM(tmp_path, device="cpu", allowed_local_media_path=tmp_path), SamplingParams(**settings)
    image.save(tmp_path / "photo.png")
    link = {"type": "image_url", "image_url": {"url": (tmp_path / "photo.png").as_uri()}}
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "Hi"}]
    prompts = [
        {"prompt": "user:<image>Hi<end>\nassistant:", "multi_modal_data": {"image": given}}
        for given in (image, [file_of(image)])
    ]
    outputs = llm.chat([[turn(image, "Hi")], [{"role": "user", "content": parts}]], params)
    outputs += llm.chat([{"role": "user", "content": [link, parts[1]]}], params)
    outputs += llm.generate(prompts, params)
    assert [list(output.outputs[0].token_ids) for output in outputs] == [expected["token_ids"]] * 5
    small = LLM(tmp_path, device="cpu", image_max_tokens=9).generate(prompts[0], params)
    assert len(small[0].prompt_token_ids) < len(outputs[0].prompt_token_ids)
    for hosts, message in [("a.test", "a list of strings"), (["*"], "allowed_media_domains has")]:
        with pytest.raises(Error, match=message):
            LLM(tmp_path, allowed_media_domains=hosts)
    for media, message in [({"audio": []}, "only images"), ({"image": "cat.png"}, "a Pillow image")]:
        with pytest.raises(Error, match=message):
            llm.generate({"prompt": "<image>", "multi_modal_data": media})

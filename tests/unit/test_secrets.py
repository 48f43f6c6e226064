"""What counts as a secret, and that a reproducer works without holding one."""

from pathlib import Path

import pytest

import paritylab
from paritylab import RecipeError, Script
from paritylab._codegen.program import Program
from paritylab._core.secrets import redacted, secrets_in
from paritylab._reproduce import of_comparison

WITH_SECRETS = [
    "HF_TOKEN=s3cr3t python a.py",
    "AWS_SECRET_ACCESS_KEY=s3cr3t python a.py",
    "WANDB_KEY=s3cr3t python a.py",
    "PGPASSWORD=s3cr3t python a.py",
    "DB=postgres://me:s3cr3t@host/db python a.py",
    "python a.py --hub_token s3cr3t",
    "python a.py --password 'two s3cr3t words'",
    "python a.py --api-key=s3cr3t",
    "python a.py --clientSecret s3cr3t",
    "python a.py +logger.wandb.api_key=s3cr3t",
    "python a.py --data 'https://host/a.tar?X-Amz-Signature=s3cr3t&x=1'",
    "python a.py --data 'https://host/a.tar?sv=1&sig=s3cr3t'",
    "python a.py --repo https://s3cr3t@github.com/me/a",
    "python a.py --db 'https://me:p@s3cr3t@host'",
    "python a.py --notify https://hooks.slack.com/services/T0/B0/s3cr3t",
    "python a.py --header 'Authorization: Bearer s3cr3t'",
    """python a.py --config '{"token": "s3cr3t", "lr": 1}'""",
    "python a.py hf_s3cr3tabcdefghijklmnopqrstuvwxyz01",
    "bash -c 'export HF_TOKEN=s3cr3t; python a.py'",
    "bash -c 'python a.py --token s3cr3t'",
    "python a.py --header 'Authorization: Token s3cr3t'",
    "python a.py --header 'Cookie: a=b; session=s3cr3t'",
    "python a.py --db postgres://me:ab/s3cr3t@host/db",
    "python a.py --db me:s3cr3t@host:5432/db",
    "python a.py --index https://me@corp.invalid:s3cr3t@host/simple",
    "python a.py --repo git+ssh://s3cr3t@host/a",
    "python a.py -u me:s3cr3t",
    "python a.py --api-keys s3cr3t --wandbkey s3cr3t2 --secrets s3cr3t3 --key s3cr3t4 --set 'password = s3cr3t5'",
    "HF_TOKEN_WRITE=s3cr3t OPENAI_API_KEY_PROD=s3cr3t2 DJANGO_SECRET_KEY_BASE=s3cr3t3 python a.py",
    "env HF_TOKEN=s3cr3t python a.py",
    "python a.py --opts WANDB.API_KEY s3cr3t SOLVER.LR 0.1",
    "python a.py hub_token s3cr3t",
    "bash -c 'aws configure set aws_secret_access_key s3cr3t && python a.py'",
    "bash -c 'wandb login --relogin s3cr3t0123456789abcdef0123456789 && python a.py'",
    "python a.py --api_keys s3cr3t1 s3cr3t2 s3cr3t3 --lr 1",
    "bash -c 'python a.py --api_keys s3cr3t1 s3cr3t2; echo done'",
    "ALERT_WEBHOOK_URL=https://chat.invalid/hooks/s3cr3t python a.py",
]


@pytest.mark.parametrize("command", WITH_SECRETS)
def test_a_secret_is_in_neither_the_text_nor_the_reproducer_which_reads_it_from_the_environment(command, monkeypatch):
    script = Script(command)
    draft = of_comparison.of_jobs(Program(of_comparison.RESERVED), {"reference": script}, {"steps": 1})
    source = draft.program.source('""', draft.body[:1], Path())
    assert "s3cr3t" not in redacted(command) + repr(script) + source and "a.py" in repr(script)
    for name, value in draft.program.variables.items():
        monkeypatch.setenv(name, value)
    exec(source, names := {})
    assert names["reference"] == script


@pytest.mark.parametrize(
    "command",
    [
        "python a.py --tokenizer gpt2 --max_tokens 512 --max-new-tokens=100000",
        "python a.py --pad_token '<pad>' --eos_token_id 50256",
        "python a.py --use_auth_token --label-key target_text --push_token true --lr 1e-3",
        "python a.py --checkpoint_key teacher --s3_key data/train.bin --cache-key v2 --sig 1e-3 --forward-pass fused",
        "python a.py --placeholder_token '<toy>' --initializer_token toy --max_new_token 100000 --token_mixer MLP",
        "python a.py --repo ssh://git@host/a --data https://host:8080/me@1 --key_dim 128 --image img@sha256:ab",
        "TOKENIZERS_PARALLELISM=false HF_TOKEN_PATH=/home/me/token python a.py https://host:8080/a?x=1",
        "python make_token.py Llama-3 MODEL.PAD_TOKEN PAD123 DATA.LABEL_FILE Train.csv SOLVER.MAX_TOKENS 4096",
        "python a.py --model meta-llama/Llama-3.2-1B --revision 0123456789abcdef0123456789abcdef01234567",
    ],
)
def test_ordinary_options_are_no_secrets(command):
    script = Script(command)
    assert not secrets_in(script.command, script.env) and eval(repr(script)) == script


def test_a_secret_of_the_environment_is_hidden_wherever_it_turns_up(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", "s3cr3t")
    assert redacted("denied for s3cr3t!") == "denied for [secret]!"
    program = Program(set())
    assert program.expression("a s3cr3t", "text") == "'a ' + os.environ.get('SERVICE_TOKEN', 'unset')"


def test_a_sentence_that_names_a_variable_is_left_whole():
    assert redacted(sentence := "Set HF_TOKEN before you login to WANDB_API_KEY servers.") == sentence


def test_errors_hide_secrets():
    for attempt in (lambda: Script("a --token s3cr3t '"), lambda: paritylab.compare("a --token s3cr3t", Script("a"))):
        with pytest.raises(RecipeError) as caught:
            attempt()
        assert "s3cr3t" not in str(caught.value)


def test_a_very_short_secret_is_hidden_in_output_and_spoils_no_sentence():
    assert redacted("denied for a", ["a"]) == "denied for [secret]"
    assert redacted("Pass a larger timeout.", ["a"], is_prose=True) == "Pass a larger timeout."

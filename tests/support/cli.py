from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "80"}
QUICK = ["--tiny", "--size", "48x32", "--steps", "1", "--window", "13", "--motion-frames", "5"]
JOB = {"prompt": "A man is talking.", "cond_video": "face.png", "cond_audio": {"person1": "speech.wav"}}

"""An ordinary Gradio app, with a backend picker and a live speed readout added by one line."""

import gradio as gr
import torch
from attnswitch.web import speed_panel
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained("google/ddpm-cifar10-32", use_safetensors=True)
pipe.to("cuda" if torch.cuda.is_available() else "cpu")


def generate(steps):
    return pipe(num_inference_steps=steps).images[0].resize((256, 256))


with gr.Blocks(analytics_enabled=False) as demo, gr.Row():
    with gr.Column():
        steps = gr.Slider(2, 100, 20, step=1, label="Steps")
        button = gr.Button("Generate", variant="primary")
        speed_panel(pipe)
    button.click(generate, steps, gr.Image(label="Image"))

if __name__ == "__main__":
    demo.launch()

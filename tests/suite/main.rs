//! End-to-end tests, through the public API and the binary. They are one program, so that it links once.

mod answers;
mod chat;
mod checkpoints;
#[cfg(feature = "gpu")]
mod choice;
mod choosing;
mod command_line;
mod common;
mod containers;
#[cfg(feature = "gpu")]
mod counts;
mod crashes;
mod damaged_files;
mod data;
mod decoding;
mod dialogue;
mod doctor;
mod examples;
mod families;
mod generation;
mod gguf;
mod gguf_input;
#[cfg(feature = "gpu")]
mod gpu;
mod graph_files;
mod graphs;
#[cfg(feature = "gpu")]
mod half_precision;
#[cfg(feature = "hub")]
mod hub;
mod int8;
mod layering;
mod library;
mod long_text;
mod lora;
mod minutes;
mod models;
mod moved;
mod multiple_choice;
mod optimizers;
mod preferences;
mod presets;
mod pretrained;
mod prompts;
mod publishing;
mod pytorch;
mod ragged;
mod ranks;
mod released;
mod settings;
mod shapes;
mod slips;
mod splits;
mod templates;
mod training;
#[cfg(feature = "gui")]
mod window;

//! What cannot be reached from outside: the shaders' translations, and failures of the device.

use super::shaders::Shader;
use crate::backend::Memory;
use crate::{Device, DeviceKind, DeviceOptions, ErrorKind, block_on};
use naga::back::{hlsl, msl, spv};

#[test]
fn every_variant_validates_and_translates_to_metal_spirv_and_hlsl() {
    for shader in Shader::variants() {
        let source = shader.source().unwrap();
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));
        let mut validator =
            naga::valid::Validator::new(naga::valid::ValidationFlags::all(), naga::valid::Capabilities::all());
        let info =
            validator.validate(&module).unwrap_or_else(|error| panic!("{shader:?}: {}", error.emit_to_string(&source)));
        let options = msl::Options { lang_version: (2, 4), ..Default::default() };
        let (metal, entries) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(entries.entry_point_names[0].is_ok(), "{shader:?}");
        // Both give NaN on some GPUs, for inputs that training reaches.
        assert!(!metal.contains("tanh(") && !metal.contains("pow("), "{shader:?}");
        spv::write_vec(&module, &info, &spv::Options { lang_version: (1, 3), ..Default::default() }, None).unwrap();
        // DX12 has no cooperative matrices, and only that kernel may depend on subgroups.
        if !source.contains("enable wgpu_cooperative_matrix") {
            assert!(!source.contains("subgroup_"), "{shader:?}");
            let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_2, ..Default::default() };
            hlsl::Writer::new(&mut String::new(), &options, &Default::default()).write(&module, &info, None).unwrap();
        }
    }
}

fn gpu() -> Device {
    block_on(Device::open(&DeviceOptions {
        kind: DeviceKind::Gpu,
        gpu_limits: Some("default".into()),
        ..DeviceOptions::default()
    }))
    .unwrap()
}

fn softmax(device: &Device) -> crate::Result<f32> {
    let mut tensor = Memory::allocating(&*device.backend).tensor(1, 1)?;
    device.backend.softmax(&mut tensor, 1.0)?;
    block_on(device.backend.read_one(&tensor))
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn a_lost_device_or_a_killed_submission_is_an_error() {
    let failures: [fn(&super::Gpu); 2] = [|gpu| gpu.queue.device.destroy(), |gpu| gpu.queue.lose_a_submission()];
    for fail in failures {
        let device = gpu();
        assert_eq!(softmax(&device).unwrap(), 1.0);
        fail(device.gpu.as_ref().unwrap());
        for _ in 0..2 {
            let error = softmax(&device).unwrap_err();
            assert!(error.kind() == ErrorKind::Device && error.to_string().contains("resumed"), "{error}");
        }
    }
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn dropped_tensors_give_their_memory_back() {
    let device = gpu();
    let held = || softmax(&device).map(|_| device.gpu.as_ref().unwrap().queue.counts().bytes_held).unwrap();
    let before = held();
    let tensor = Memory::allocating(&*device.backend).tensor(1024, 1024).unwrap();
    assert_eq!(held(), before + (4 << 20));
    drop(tensor);
    assert_eq!(held(), before);
}

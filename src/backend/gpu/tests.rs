//! What cannot be reached from outside: the shaders' translations, and failures of the device.

use super::design::Design;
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
            // Without dxcompiler.dll there is only FXC, which has 5.1 and no f16.
            let for_fxc = (!source.contains("enable f16")).then_some(hlsl::ShaderModel::V5_1);
            for shader_model in [hlsl::ShaderModel::V6_2].into_iter().chain(for_fxc) {
                let (mut text, options) = (String::new(), hlsl::Options { shader_model, ..Default::default() });
                hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None).unwrap();
            }
        }

        // Metal can drop the read of a value that one invocation stores for all.
        let mut shared = module.global_variables.iter().filter(|(_, it)| it.space == naga::AddressSpace::WorkGroup);
        assert!(shared.all(|(_, it)| matches!(module.types[it.ty].inner, naga::TypeInner::Array { .. })), "{shader:?}");
        assert!(!source.contains("workgroupUniformLoad"), "{shader:?}");
        // It has also lost a barrier's ordering among 32 invocations.
        let invocations: u32 = module.entry_points[0].workgroup_size.iter().product();
        assert!(
            invocations as usize == shader.invocations() || matches!(shader, Shader::Plain("bfs", _)),
            "{shader:?}"
        );
        assert!(invocations > 32 || !metal.contains("threadgroup_barrier"), "{shader:?}");
        // WebGPU's default limits, and less where matrix units want several workgroups on a core.
        let globals = |wanted: fn(&naga::AddressSpace) -> bool| {
            module.global_variables.iter().filter(move |(_, it)| wanted(&it.space))
        };
        let sizes = globals(|space| *space == naga::AddressSpace::WorkGroup)
            .map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx()));
        let is_lean = matches!(shader, Shader::Matmul { design: Design::Cooperative { tile: 64, .. }, .. });
        assert!(
            sizes.map(|bytes| bytes.next_multiple_of(16)).sum::<u32>() <= if is_lean { 10 << 10 } else { 16 << 10 },
            "{shader:?}"
        );
        assert!(
            globals(|space| matches!(space, naga::AddressSpace::Storage { .. })).count() <= 8 && invocations <= 256,
            "{shader:?}"
        );
        // DX12 gives an indirect dispatch a size of zero.
        let is_indirect = matches!(shader, Shader::Plain("bfs", "expand" | "gather"));
        assert!(!is_indirect || !source.contains("num_workgroups"), "{shader:?}");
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

fn double_a_half(device: &Device) -> crate::Result<f32> {
    let memory = &mut Memory::allocating(&*device.backend);
    let (mut sum, half) = (memory.tensor(1, 1)?, memory.table(1, 1, |_, _| 0.5)?);
    device.backend.add_scaled(&mut sum, &half, 2.0)?;
    block_on(device.backend.read_one(&sum))
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn a_lost_device_or_a_killed_submission_is_an_error() {
    let failures: [fn(&super::Gpu); 2] =
        [|gpu| gpu.queue.driver.as_ref().unwrap().device.destroy(), |gpu| gpu.queue.lose_a_submission()];
    for fail in failures {
        let device = gpu();
        assert_eq!(double_a_half(&device).unwrap(), 1.0);
        fail(device.gpu.as_ref().unwrap());
        for _ in 0..2 {
            let error = double_a_half(&device).unwrap_err();
            assert!(error.kind() == ErrorKind::Device && error.to_string().contains("resumed"), "{error}");
        }
    }
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn dropped_tensors_give_their_memory_back() {
    let device = gpu();
    let held = || double_a_half(&device).map(|_| device.gpu.as_ref().unwrap().queue.counts().bytes_held).unwrap();
    let before = held();
    let tensor = Memory::allocating(&*device.backend).tensor(1024, 1024).unwrap();
    assert_eq!(held(), before + (4 << 20));
    drop(tensor);
    assert_eq!(held(), before);
}

#[test]
#[ignore = "needs a GPU; a software one will do"]
fn threads_that_share_a_device_keep_their_norms_apart() {
    let device = gpu();
    let take_norms = |value: f32| {
        let (backend, memory) = (&*device.backend, &mut Memory::allocating(&*device.backend));
        let (mut tensors, mut sum) = (memory.tensors(1, [8; 40]).unwrap(), memory.tensor(1, 1).unwrap());
        tensors.iter_mut().for_each(|tensor| backend.write(tensor, 0, &[value; 8]).unwrap());
        for _ in 0..200 {
            backend.sum_of_squares(&mut sum, &mut tensors.iter()).unwrap();
            assert_eq!(block_on(backend.read_one(&sum)).unwrap(), 320.0 * value * value);
        }
    };
    std::thread::scope(|scope| [1.0, 2.0, 3.0].map(|value| drop(scope.spawn(move || take_norms(value)))));
}

#[test]
fn a_plan_counts_on_what_each_kind_of_gpu_can_hold() {
    use wgpu::{Backend, DeviceType};
    let (system, heap) = (Some(30_000), Some(200));
    let cases = [
        (Backend::Metal, DeviceType::IntegratedGpu, None, Some(20_000)),
        (Backend::Vulkan, DeviceType::IntegratedGpu, heap, system),
        (Backend::Vulkan, DeviceType::DiscreteGpu, heap, Some(190)),
        (Backend::Dx12, DeviceType::DiscreteGpu, heap, Some(190)),
        (Backend::Vulkan, DeviceType::DiscreteGpu, None, None),
        (Backend::BrowserWebGpu, DeviceType::Cpu, None, None),
    ];
    for (backend, kind, heap, expected) in cases {
        assert_eq!(super::memory::budget((backend, kind), system, heap), expected, "{backend:?} {kind:?}");
    }
}

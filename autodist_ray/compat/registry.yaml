# Every private name and every patch of a library that we use. registry.py checks a library when it is first used.
#
#   in       a module, or module:name. Of several, separated by " | ", the first that exists.
#   uses     attributes that it must have, or that its methods must set
#   patches  for each set of patches.py, an event and the function to replace. Brackets list all of its parameters.
#   since    the first version that must have them
tensorflow:
  - in: tensorflow.python.ops.resource_variable_ops:BaseResourceVariable
    why: Every lookup ends in a read, which tells the variable. Every op on a variable asks for its handle.
    patches:
      tracing: {read: _read_variable_op(self no_copy), sparse_read: sparse_read(self indices name)}
      watching: {handle: _handle}
      functions: {handle: handle}
    uses: _distribute_strategy _unique_id _validate_shape
  - in: tensorflow.python.ops.resource_variable_ops:UninitializedVariable
    why: A variable that has its shape and takes no memory.
  - in: tensorflow.python.ops.gen_resource_variable_ops
    why: A kernel for each variable's name is most of the cost of making it.
    patches: {tracing: {variable_handle: var_handle_op(dtype shape container shared_name debug_name allowed_devices name)}}
  - in: tensorflow.python.ops.gen_array_ops
    why: Keras's Embedding reads the whole table before it gathers rows.
    patches: {tracing: {gather: gather_v2(params indices axis batch_dims name)}}
  - in: tensorflow.python.ops.array_grad
    why: It scatters into one flat table, which hides that rows stay apart.
    patches: {tracing: {gather_gradient: _BatchGatherGrad(params_shape values indices batch_dims gather_dim_size)}}
  - in: tensorflow.python.ops.gen_math_ops
    why: Every sum ends here, those of a synchronized BatchNormalization too.
    patches: {tracing: {sum: _sum(input axis keep_dims name)}}
  - in: tensorflow.python.framework.random_seed
    why: Unseeded ops must agree between replicas, and the global seed would change seeded ones too.
    patches: {tracing: {op_seed: get_seed(op_seed)}}
    uses: _graph_to_seed_dict
  - {in: tensorflow.python.data.util.random_seed, why: Likewise., patches: {tracing: {dataset_seed: get_seed(seed)}}}
  - in: tensorflow.python.eager.polymorphic_function.polymorphic_function:Function
    why: A nested tf.function would reuse a trace that holds no synchronisation. distribute() notes a script's calls.
    patches: {tracing: {function: __call__}, functions: {call: _call}}
    uses: _jit_compile _name
  - in: tensorflow.python.eager.polymorphic_function.tracing_compilation
    why: distribute() takes notes while a script's function is traced.
    patches: {functions: {trace: _create_concrete_function}}
  - {in: "tensorflow.core.function.polymorphism.function_type:FunctionType", why: Gives a call's results their nest., uses: pack_output}
  - {in: tensorflow.python.eager.record, why: A call that a tape records stays on the driver., uses: could_possibly_record}
  - in: tensorflow.python.data.ops.iterator_ops:OwnedIterator
    why: A pipeline reads variables where no Python runs.
    patches: {calls: {iterator: _iterator_resource}}
    uses: _dataset
  - {in: "tensorflow:data.Dataset", why: Likewise., patches: {calls: {dataset: _variant_tensor}}, uses: _variant_tensor_attr}
  - {in: "tensorflow:GradientTape", why: Tells of an eager loop., patches: {eager: {gradient: gradient}}}
  - {in: "tensorflow:distribute.MirroredStrategy", why: distribute() takes its place., patches: {strategies: {make: __init__}}}
  - {in: "tensorflow:distribute.MultiWorkerMirroredStrategy", why: Likewise., patches: {strategies: {make: __init__}}}
  - {in: "tensorflow:distribute.OneDeviceStrategy", why: Likewise., patches: {strategies: {make: __init__}}}
  - {in: "tensorflow.python.distribute.distribute_lib:_DefaultDistributionExtended", why: Likewise., uses: _call_for_each_replica _scope}
  - in: tensorflow.python.distribute.distribute_lib
    why: Inside merge_call it wants the scope, which the stand-in never enters.
    patches: {strategies: {check_scope: _require_cross_replica_or_default_context_extended(extended error_message)}}
  - {in: "tensorflow:random.Generator", why: A strategy keys it by replica., patches: {strategies: {mark: __init__, key: _preprocess_key(self key)}}}
  - in: tensorflow.python.eager.polymorphic_function.concrete_function:ConcreteFunction
    why: The public call takes longer than a small step. An earlier trace holds variables' handles itself.
    patches: {calls: {call: _call_flat(self tensor_inputs captured_inputs)}}
  - in: tensorflow:profiler.experimental
    why: The ops that it is to capture run on the hosts.
    patches: {profiles: {start: start(logdir options), stop: stop(save)}}
  - {in: tensorflow.python.profiler.profiler_v2, why: Likewise., patches: {profiles: {start: start(logdir options), stop: stop(save)}}}
  - {in: "tensorflow:nn", why: Its loops lose their shapes., patches: {tracing: {ctc_loss: ctc_loss}}}
  - {in: "tensorflow:summary", why: The writers are on the driver., patches: {tracing: {summary: write(tag tensor step metadata name)}}}
  - {in: "tensorflow:compat.v2.summary", why: Likewise., patches: {tracing: {summary: write(tag tensor step metadata name)}}}
  - in: tensorflow:config
    why: Keras chooses kernels by the devices that it sees, and the driver traces for the hosts'.
    patches: {tracing: {devices: list_logical_devices(device_type)}}
  - in: tensorflow:distribute.ReplicaContext
    why: These would see only one replica.
    patches: {tracing: {tf.distribute: all_reduce all_gather merge_call}}
  - {in: "tensorflow:distribute.Strategy", why: Likewise., patches: {tracing: {tf.distribute: reduce gather}}}
  - {in: "tensorflow:compat.v1.train.Optimizer", why: It is refused., patches: {tracing: {foreign_optimizer: apply_gradients}}, subclasses: true}
  - {in: tensorflow.python.eager.context, why: Functions and collectives of a process., uses: FunctionCallOptions anonymous_name context global_seed}
  - {in: "tensorflow.python.eager.context:Context", why: Likewise., uses: _collective_ops_server_def _rng add_function_def call_function enable_collective_ops}
  - {in: tensorflow.python.eager.execute, why: Runs one traced op by itself., uses: execute}
  - {in: tensorflow.python.framework.config, why: Tells whether ops are deterministic., uses: is_op_determinism_enabled disable_op_determinism}
  - {in: tensorflow.python.client.device_lib, why: Tells each device's memory., uses: list_local_devices}
  - {in: tensorflow.python.autograph.impl.api, why: Converts the user's step and none of our code., uses: converted_call}
  - {in: tensorflow.python.autograph.core.converter, why: Likewise., uses: ConversionOptions}
  - {in: tensorflow.python.autograph.core.ag_ctx, why: Likewise., uses: ControlStatusCtx Status control_status_ctx}
  - {in: tensorflow.python.ops.summary_ops_v2, why: Tells a thread's summary writer., uses: _summary_state}
  - {in: "tensorflow:__internal__", why: Classes with no public name., uses: CompositeTensor EagerTensor FuncGraph get_enclosing_xla_context tracking}
  - {in: "tensorflow:__internal__.EagerTensor", why: The public dtype and shape take a tenth of a small step., uses: _datatype_enum _shape_tuple}
  - {in: tensorflow.python.framework.constant_op, why: Likewise., uses: convert_to_eager_tensor}
  - {in: "tensorflow:TensorShape", why: Likewise for tracing., uses: _dims}
  - {in: "tensorflow:Graph", why: Reads nested functions and makes ops from their definitions., uses: _create_op_internal _get_function}
  - {in: "tensorflow:Operation", why: Likewise., uses: _add_control_input _id _update_input}
  - in: tensorflow.python.framework.auto_control_deps:AutomaticControlDependencies
    why: It does not order a loop or a branch that uses a variable with the collectives beside it.
    patches: {tracing: {finish_graph: __exit__}}
  - {in: tensorflow.python.framework.function_def_to_graph, why: Likewise., uses: function_def_to_graph}
  - {in: tensorflow.python.framework.op_def_registry, why: Likewise., uses: get}
  - {in: "tensorflow:lookup.experimental.MutableHashTable", why: Copies a table., uses: _default_value}
  - in: tensorflow:data.Dataset
    why: Takes a pipeline apart and puts it together again. A stage whose class is not known is left as it is.
    uses: _as_serialized_graph _flat_structure _functions _inputs _variant_tensor
  - {in: tensorflow.python.data.ops.dataset_ops, why: Likewise., uses: _VariantDataset}
  - {in: tensorflow.python.ops.gen_dataset_ops, why: Likewise., uses: dummy_seed_generator flat_map_dataset map_dataset parallel_map_dataset_v2 shuffle_dataset_v3}
  - {in: "tensorflow.python.data.ops.map_op:_ParallelMapDataset", why: Likewise., uses: _map_func _num_parallel_calls _use_inter_op_parallelism}
  - {in: "tensorflow.python.data.ops.padded_batch_op:_PaddedBatchDataset", why: Likewise., uses: _batch_size _drop_remainder _padded_shapes _padding_values}
  - {in: "tensorflow.python.data.ops.shuffle_op:_ShuffleDataset", why: Likewise., uses: _buffer_size _reshuffle_each_iteration _seed _seed2}
  - {in: "tensorflow.python.data.ops.repeat_op:_RepeatDataset", why: Likewise., uses: _count}
  - {in: "tensorflow.python.data.ops.concatenate_op:_ConcatenateDataset", why: It opens its input late.}
  - {in: "tensorflow.python.data.ops.directed_interleave_op:_DirectedInterleaveDataset", why: Likewise.}
keras:
  - in: keras.src.backend.tensorflow.trainer:TensorFlowTrainer | keras.src.backend.tensorflow.trainer:Trainer
    why: distribute() gives Keras's loops their steps. Without a GPU, compile turns jit_compile="auto" into False.
    patches:
      distribute:
        {train_function: make_train_function, test_function: make_test_function, predict_function: make_predict_function,
         train_on_batch: train_on_batch, test_on_batch: test_on_batch, predict_on_batch: predict_on_batch}
      compile: {compile: compile}
    uses: _compile_config _distribute_strategy _eval_epoch_iterator _initial_epoch
  - in: keras.src.backend.tensorflow.trainer:TensorFlowTrainer | keras.src.backend.tensorflow.trainer:Trainer
    why: distribute() notes each call. MLflow keeps the method that it found, so the swap is inside Keras's own wrapper.
    patches: {distribute: {train: fit, test: evaluate, predict: predict}}
    inside_wrapper: true
  - in: keras.src.backend.tensorflow.trainer:TensorFlowTrainer | keras.src.backend.tensorflow.trainer:Trainer
    why: Under a strategy, Keras opens the data once more.
    patches: {strategies: {mark: __init__, look_ahead: _maybe_symbolic_build(self iterator data_batch)}}
  - {in: keras.src.utils.traceback_utils, why: Likewise., uses: filter_traceback}
  - in: keras.src.backend.tensorflow.trainer
    why: distribute() gives Keras's loops their batches.
    patches: {distribute: {iterator: TFEpochIterator}}
    uses: potentially_ragged_concat
  - {in: "keras.src.trainers.epoch_iterator:EpochIterator", why: Likewise., uses: _enumerate_iterator _get_iterator catch_stop_iteration}
  - {in: keras.src.trainers.data_adapters, why: Likewise., uses: get_data_adapter}
  - {in: "keras.src.trainers.data_adapters.data_adapter:DataAdapter", why: Likewise.}
  - {in: "keras.src.trainers.data_adapters.array_data_adapter:ArrayDataAdapter", why: Likewise., uses: _inputs _num_samples}
  - {in: keras.src.trainers.data_adapters.array_slicing, why: Likewise., uses: convert_to_sliceable}
  - {in: keras.src.trainers.data_adapters.data_adapter_utils, why: Likewise., uses: class_weight_to_sample_weights}
  - {in: keras.src.trainers.trainer, why: What jit_compile="auto" would be on a GPU., uses: model_supports_jit}
  - {in: "keras:callbacks.TensorBoard", why: Tells whether it needs every batch., uses: _should_trace}
  - in: keras.src.optimizers.base_optimizer:BaseOptimizer
    why: The engine takes the gradients at the outermost call, and Keras has no public way to split an optimizer.
    patches:
      tracing:
        optimizer.__init__: __init__
        optimizer.build: build exclude_from_weight_decay
        optimizer.apply: apply(self grads trainable_variables)
        optimizer.apply_gradients: apply_gradients(self grads_and_vars)
    subclasses: true
    uses: >-
      _accumulated_gradients _apply_weight_decay _backend_apply_gradients _backend_update_step _clip_gradients
      _get_variable_index _iterations _learning_rate _trainable_variables _use_weight_decay _variables
  - in: keras.src.optimizers.base_optimizer:BaseOptimizer
    why: Tells of an eager loop. A large table's state is made, saved and loaded a few rows at a time.
    patches:
      eager: {update: _backend_apply_gradients(self grads trainable_variables)}
      table_files: {slot: add_variable, save: save_own_variables(self store), load: load_own_variables(self store)}
  - {in: keras.src.saving.saving_lib, why: Likewise., patches: {variable_files: {fits: is_memory_sufficient(model)}}}
  - in: keras:Variable
    why: A large model's variables are made, loaded and saved one at a time.
    patches:
      variable_files: {initialize: _initialize(self value), assign: _direct_assign(self value), array: __array__ numpy}
  - {in: "keras.src.saving.saving_lib:H5IOStore", why: Likewise., uses: _h5_entry_group}
  - {in: "keras:optimizers.SGD", why: Fused updates need the state by name., uses: momentums}
  - {in: "keras:optimizers.Adam", why: Likewise., uses: _momentums _velocities _velocity_hats}
  - {in: "keras:optimizers.RMSprop", why: Likewise., uses: _average_gradients _momentums _velocities}
  - {in: "keras:optimizers.Adagrad", why: Likewise., uses: _accumulators}
  - {in: "keras:optimizers.Adamax", why: Likewise., uses: _m _u}
  - {in: "keras:optimizers.Adadelta", why: Likewise., uses: _accumulated_delta_vars _accumulated_grads}
  - {in: "keras:Optimizer", why: Weight decay before the optimizer is built., uses: _is_excluded_from_weight_decay, since: "3.16"}
  - in: keras:layers.BatchNormalization
    why: The fused op, local statistics, and synchronized ones in a step of the user's own.
    patches: {tracing: {normalization: call(self inputs training mask), layer.moments: _moments(self inputs mask)}}
  - in: keras.src.backend.tensorflow.ops.nn | keras.src.backend.tensorflow.nn
    why: Likewise.
    patches: {tracing: {moments: _compute_moments_sync(x axes keepdims)}}
  - in: keras.src.backend.tensorflow.ops.nn | keras.src.backend.tensorflow.nn
    why: It remembers which devices the driver has.
    patches: {tracing: {cpu_only: _cpu_only()}}
    since: "3.15.1"
  - in: keras.src.backend.tensorflow.ops.image | keras.src.backend.tensorflow.image
    why: The elastic transform calls it for one row after another.
    patches: {tracing: {map_coordinates: map_coordinates}}
  - {in: "keras:layers.RandomElasticTransform", why: Likewise., patches: {tracing: {elastic: _transform_images}}, since: "3.14"}
  - in: keras:layers.ContrastLimitedAdaptiveHistogramEqualization
    why: It computes places in one flat table for all its images.
    patches: {tracing: {equalization: _clahe(self images)}}
    since: "3.14"
  - {in: "keras:initializers.Constant", why: It needs twice the memory., patches: {tracing: {constant: __call__(self shape dtype)}}}
  - {in: "keras:initializers.Zeros", why: Large state gets huge pages., patches: {tracing: {constant: __call__(self shape dtype)}}}
  - in: keras:Variable
    why: Reaches the tf.Variable, wraps a shard, and makes a table with no rows.
    uses: _constraint _deferred_initialize _initialize _initialize_with_initializer _initializer _ndim _path _shape _value
  - {in: "keras:Metric", why: Finds the state of nested metrics., uses: _metrics _variables}
  - {in: keras.src.trainers.compile_utils, why: Likewise., uses: CompileMetrics MetricsList}
  - {in: "keras:Layer", why: Finds and pickles a model's parts., uses: _flatten_layers _loss_ids _losses _outbound_nodes}
  - {in: "keras.src.models.functional:Functional", why: Likewise.}
  - {in: "keras.src.models.model:inject_functional_model_class", why: Likewise.}
  - {in: "keras.src.ops.function:Function", why: Likewise., uses: _nodes}
  - {in: "keras.src.saving.keras_saveable:KerasSaveable", why: Likewise.}
  - {in: "keras.src.utils.tracking:Tracker", why: Likewise., uses: config stored_ids}
tf_keras:
  - {in: "tf_keras:optimizers.Optimizer", why: It is refused., patches: {tracing: {foreign_optimizer: apply_gradients}}, subclasses: true}
  - {in: "tf_keras:optimizers.legacy.Optimizer", why: Likewise., patches: {tracing: {foreign_optimizer: apply_gradients}}, subclasses: true}
ray:
  - {in: "ray._private.state:state", why: Tells which nodes are being drained and what each has free., uses: get_draining_nodes available_resources_per_node}
  - {in: ray._private.utils, why: Tells a container's share of the cores and where `ray start` left a cluster., uses: get_num_cpus read_ray_address}
  - in: ray.experimental.internal_kv
    why: Tells whether there is an autoscaler, and holds each run's status.
    uses: _internal_kv_del _internal_kv_get _internal_kv_list _internal_kv_put internal_kv_get_gcs_client
  - {in: "ray.core.generated.autoscaler_pb2:GetClusterStatusReply", why: Tells whether there is an autoscaler.}
  - {in: "ray._private.worker:init", why: Keeps a local Ray on loopback. Its SIGTERM handler is not the script's., uses: _node_ip_address}
  - {in: ray.cloudpickle.cloudpickle, why: Pickles by value for one pickler alone., uses: _dynamic_class_reduce _make_skeleton_class dynamic_subimport}
  - {in: "ray.cloudpickle.cloudpickle:Pickler", why: Likewise., uses: _dynamic_function_reduce}
ray.data:
  - {in: "ray.data:DataIterator", why: A replica's shard is one., uses: _to_ref_bundle_iterator}
  - {in: "ray.data._internal.stats:DatasetStats", why: Likewise.}
  - {in: "ray.data:Dataset.copy", why: A copy with options of its own., uses: _deep_copy}
ray.train:
  - {in: "ray.train:Result", why: fit returns one., uses: _storage_filesystem}
ray.tune:
  - {in: "ray.tune:Trainable", why: Finds out before a trial trains whether it can save., uses: _storage}
  - {in: "ray.train._internal.storage:StorageContext", why: Likewise., uses: _check_validation_file}

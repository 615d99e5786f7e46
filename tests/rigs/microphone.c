/* A virtual ALSA microphone, controlled by microphone.py through a shared page of integers.
 *
 * It loops room.raw at the pace of the clock, plays sound.raw once when asked to, overruns like
 * hardware, and fails on command. It offers one channel count and one format, and its audio is
 * at the higher of its two rates. Its mixer has the switches in CONTROLS. */
#include <alsa/asoundlib.h>
#include <alsa/control_external.h>
#include <alsa/pcm_external.h>
#include <limits.h>
#include <sys/mman.h>
#include <sys/timerfd.h>

enum { WORKING, UNPLUGGED, BUSY, STALLED, HANGING, ZEROS, STUCK_AT_ZERO, OVERRUN };

struct shared_state {
    volatile int32_t fault, requested, played, unpaced, open_count, seconds_read;
    int32_t rate, channels, format, lower_rate, locked, switches[4], unused;
    double capture_started_s; /* when capture last started, on CLOCK_MONOTONIC */
};

struct audio_file {
    int file;
    size_t size, offset;
};

struct device {
    snd_pcm_ioplug_t plug;
    struct shared_state *shared_state;
    char directory[PATH_MAX - 16];
    struct audio_file room, sound;
    int32_t playing, stuck;
    double started;
    int64_t frames_skipped, frames_read; /* frames: gained on the clock while unpaced, and read since the start */
    size_t frame_bytes;
};

static double get_time_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int open_file(const char *directory, const char *name)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    return open(path, O_RDWR | O_CLOEXEC);
}

static void load_audio(struct device *device, struct audio_file *audio_file, const char *name)
{
    if (audio_file->size)
        close(audio_file->file);
    audio_file->file = open_file(device->directory, name);
    audio_file->size = lseek(audio_file->file, 0, SEEK_END);
    audio_file->offset = 0;
}

static int on_start(snd_pcm_ioplug_t *plug)
{
    struct device *device = plug->private_data;
    int64_t period_ns = plug->period_size * 1e9 / plug->rate;
    struct timespec period = {period_ns / 1000000000, period_ns % 1000000000};
    device->shared_state->capture_started_s = device->started = get_time_s();
    device->frames_skipped = device->frames_read = 0;
    return timerfd_settime(plug->poll_fd, 0, &(struct itimerspec){period, period}, NULL);
}

static int on_stop(snd_pcm_ioplug_t *plug)
{
    return 0;
}

static snd_pcm_sframes_t on_pointer(snd_pcm_ioplug_t *plug)
{
    struct device *device = plug->private_data;
    struct shared_state *shared_state = device->shared_state;
    while (shared_state->fault == HANGING)
        usleep(20000);
    if (shared_state->fault == UNPLUGGED)
        snd_pcm_ioplug_set_state(plug, SND_PCM_STATE_DISCONNECTED);
    if (plug->state != SND_PCM_STATE_RUNNING || shared_state->fault == STALLED)
        return plug->hw_ptr % plug->buffer_size;
    if (shared_state->fault == OVERRUN) {
        shared_state->fault = WORKING;
        return -EPIPE;
    }
    int64_t frames_captured = (int64_t)((get_time_s() - device->started) * plug->rate) + device->frames_skipped;
    if (shared_state->unpaced == 2 || (shared_state->unpaced && shared_state->requested != shared_state->played)) {
        int64_t ahead = device->frames_read + plug->period_size;
        if (ahead < (int64_t)plug->hw_ptr)
            ahead = plug->hw_ptr;
        device->frames_skipped += ahead - frames_captured;
        frames_captured = ahead;
    }
    return frames_captured - device->frames_read >= (int64_t)plug->buffer_size ? -EPIPE : frames_captured % plug->buffer_size;
}

static snd_pcm_sframes_t on_transfer(snd_pcm_ioplug_t *plug, const snd_pcm_channel_area_t *areas,
                                     snd_pcm_uframes_t offset, snd_pcm_uframes_t frames)
{
    struct device *device = plug->private_data;
    struct shared_state *shared_state = device->shared_state;
    char *out = (char *)areas->addr + offset * device->frame_bytes;
    if (shared_state->requested != shared_state->played && shared_state->requested != device->playing) {
        device->playing = shared_state->requested;
        load_audio(device, &device->sound, "sound.raw");
    }
    device->stuck |= shared_state->fault == STUCK_AT_ZERO;
    for (size_t left = frames * device->frame_bytes, size; left; left -= size, out += size) {
        struct audio_file *audio_file = device->playing > shared_state->played ? &device->sound : &device->room;
        size = audio_file->size - audio_file->offset < left ? audio_file->size - audio_file->offset : left;
        if (device->stuck || shared_state->fault == ZEROS)
            memset(out, 0, size);
        else if (pread(audio_file->file, out, size, audio_file->offset) < 0)
            return -EIO;
        audio_file->offset = (audio_file->offset + size) % audio_file->size;
        if (!audio_file->offset && audio_file == &device->sound)
            shared_state->played = device->playing;
    }
    shared_state->seconds_read += (device->frames_read + frames) / plug->rate - device->frames_read / plug->rate;
    device->frames_read += frames;
    return frames;
}

static int on_poll(snd_pcm_ioplug_t *plug, struct pollfd *polled, unsigned count,
                   unsigned short *events)
{
    uint64_t ticks;
    *events = read(plug->poll_fd, &ticks, sizeof ticks) > 0 ? POLLIN : 0;
    return 0;
}

static int on_close(snd_pcm_ioplug_t *plug)
{
    struct device *device = plug->private_data;
    close(plug->poll_fd);
    close(device->room.file);
    if (device->sound.size)
        close(device->sound.file);
    munmap(device->shared_state, sizeof *device->shared_state);
    free(device);
    return 0;
}

static const snd_pcm_ioplug_callback_t callbacks = {
    .start = on_start, .stop = on_stop, .pointer = on_pointer, .transfer = on_transfer,
    .poll_revents = on_poll, .close = on_close,
};

static void constrain_parameter(snd_pcm_ioplug_t *plug, int parameter, unsigned only)
{
    snd_pcm_ioplug_set_param_list(plug, parameter, 1, &only);
}

static struct shared_state *open_shared_state(snd_config_t *conf, const char **directory)
{
    snd_config_t *node;
    snd_config_search(conf, "directory", &node);
    snd_config_get_string(node, directory);
    int file = open_file(*directory, "shared_state");
    struct shared_state *shared_state = mmap(NULL, sizeof *shared_state, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return shared_state;
}

SND_PCM_PLUGIN_DEFINE_FUNC(virtualmic)
{
    const char *directory;
    struct shared_state *shared_state = open_shared_state(conf, &directory);
    int refusal = shared_state->fault == UNPLUGGED ? -ENODEV : shared_state->fault == BUSY ? -EBUSY : 0;
    if (refusal) {
        munmap(shared_state, sizeof *shared_state);
        return refusal;
    }
    struct device *device = calloc(1, sizeof *device);
    snd_pcm_ioplug_t *plug = &device->plug;
    snprintf(device->directory, sizeof device->directory, "%s", directory);
    load_audio(device, &device->room, "room.raw");
    device->shared_state = shared_state;
    device->frame_bytes = snd_pcm_format_size(shared_state->format, shared_state->channels);
    shared_state->open_count++;
    plug->version = SND_PCM_IOPLUG_VERSION;
    plug->name = "virtual microphone";
    plug->callback = &callbacks;
    plug->private_data = device;
    plug->poll_fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
    plug->poll_events = POLLIN;
    int error = snd_pcm_ioplug_create(plug, name, stream, mode);
    if (error < 0)
        return error;
    constrain_parameter(plug, SND_PCM_IOPLUG_HW_ACCESS, SND_PCM_ACCESS_RW_INTERLEAVED);
    constrain_parameter(plug, SND_PCM_IOPLUG_HW_FORMAT, shared_state->format);
    constrain_parameter(plug, SND_PCM_IOPLUG_HW_CHANNELS, shared_state->channels);
    unsigned rates[] = {shared_state->rate, shared_state->lower_rate};
    snd_pcm_ioplug_set_param_list(plug, SND_PCM_IOPLUG_HW_RATE, shared_state->lower_rate ? 2 : 1, rates);
    snd_pcm_ioplug_set_param_minmax(plug, SND_PCM_IOPLUG_HW_PERIOD_BYTES, 96, 1 << 20);
    snd_pcm_ioplug_set_param_minmax(plug, SND_PCM_IOPLUG_HW_PERIODS, 2, 32);
    *pcmp = plug->pcm;
    return 0;
}

SND_PCM_PLUGIN_SYMBOL(virtualmic);

/* As USB audio and two kinds of codec name an AGC, and then a control that is none. */
static const char *const CONTROLS[] = {"Auto Gain Control", "Left AGC Capture Switch",
                                       "ALC Function", "ALC Noise Gate Switch"};
enum { MENU = 2 };

static int count_controls(snd_ctl_ext_t *mixer)
{
    return 4;
}

static int name_control(snd_ctl_ext_t *mixer, unsigned key, snd_ctl_elem_id_t *id)
{
    snd_ctl_elem_id_set_interface(id, SND_CTL_ELEM_IFACE_MIXER);
    snd_ctl_elem_id_set_name(id, CONTROLS[key]);
    return 0;
}

static snd_ctl_ext_key_t find_control(snd_ctl_ext_t *mixer, const snd_ctl_elem_id_t *id)
{
    for (int key = 0; key < 4; key++)
        if (!strcmp(snd_ctl_elem_id_get_name(id), CONTROLS[key]))
            return key;
    return SND_CTL_EXT_KEY_NOT_FOUND;
}

static int describe_control(snd_ctl_ext_t *mixer, snd_ctl_ext_key_t key, int *type,
                            unsigned *access, unsigned *count)
{
    *type = key == MENU ? SND_CTL_ELEM_TYPE_ENUMERATED : SND_CTL_ELEM_TYPE_BOOLEAN;
    *access = SND_CTL_EXT_ACCESS_READWRITE;
    *count = 1;
    return 0;
}

static int count_choices(snd_ctl_ext_t *mixer, snd_ctl_ext_key_t key, unsigned *count)
{
    *count = 2;
    return 0;
}

static int name_choice(snd_ctl_ext_t *mixer, snd_ctl_ext_key_t key, unsigned choice, char *name,
                       size_t size)
{
    snprintf(name, size, choice ? "Stereo" : "Off");
    return 0;
}

static int read_switch(snd_ctl_ext_t *mixer, snd_ctl_ext_key_t key, long *value)
{
    *value = ((struct shared_state *)mixer->private_data)->switches[key];
    return 0;
}

static int write_switch(snd_ctl_ext_t *mixer, snd_ctl_ext_key_t key, long *value)
{
    struct shared_state *shared_state = mixer->private_data;
    if (shared_state->locked)
        return -EPERM;
    shared_state->switches[key] = *value;
    return 1;
}

static int read_enum(snd_ctl_ext_t *mixer, snd_ctl_ext_key_t key, unsigned *choice)
{
    *choice = ((struct shared_state *)mixer->private_data)->switches[key];
    return 0;
}

static int write_enum(snd_ctl_ext_t *mixer, snd_ctl_ext_key_t key, unsigned *choice)
{
    return write_switch(mixer, key, &(long){*choice});
}

static void close_mixer(snd_ctl_ext_t *mixer)
{
    munmap(mixer->private_data, sizeof(struct shared_state));
    free(mixer);
}

static const snd_ctl_ext_callback_t mixer_callbacks = {
    .elem_count = count_controls, .elem_list = name_control, .find_elem = find_control,
    .get_attribute = describe_control, .get_enumerated_info = count_choices,
    .get_enumerated_name = name_choice, .read_integer = read_switch, .write_integer = write_switch,
    .read_enumerated = read_enum, .write_enumerated = write_enum, .close = close_mixer,
};

SND_CTL_PLUGIN_DEFINE_FUNC(virtualmic)
{
    const char *directory;
    snd_ctl_ext_t *mixer = calloc(1, sizeof *mixer);
    mixer->version = SND_CTL_EXT_VERSION;
    mixer->poll_fd = -1;
    mixer->callback = &mixer_callbacks;
    mixer->private_data = open_shared_state(conf, &directory);
    int error = snd_ctl_ext_create(mixer, name, mode);
    *handlep = mixer->handle;
    return error;
}

SND_CTL_PLUGIN_SYMBOL(virtualmic);

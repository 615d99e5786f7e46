blueprint:
  name: Notify of shouts and screams
  description: >-
    One notification for each incident that shoutwatch sensors hear, with Acknowledge and False
    alarm buttons, and one when a sensor has been offline or deaf for a while. Sensors that you add
    later are included.
  domain: automation
  homeassistant:
    min_version: 2025.4.0  # in which a loop can update a variable
  input:
    notify:
      name: Notification action
      description: For example notify.mobile_app_my_phone
      selector:
        text:
    critical:
      name: Ring through silent mode for
      description: A critical alert on iOS, and the alarm stream on Android. Not for an old alert.
      default: []
      selector:
        select:
          multiple: true
          options: [scream, shout, test]
    media_players:
      name: Stay quiet while one of these plays
      description: Screams on TV set the sensor off. A real scream during a film is then missed.
      default: []
      selector:
        entity:
          multiple: true
          filter: {domain: media_player}
    deaf_minutes:
      name: Notify after this long offline or deaf
      default: 5
      selector:
        number: {min: 1, max: 120, unit_of_measurement: min}
    only:
      name: Only some sensors
      description: Leave both empty for all of them.
      collapsed: true
      input:
        alert:
          name: Their Alert entities
          default: []
          selector:
            entity:
              multiple: true
              filter: {integration: mqtt, domain: event}
        microphone_problem:
          name: Their Microphone problem entities
          default: []
          selector:
            entity:
              multiple: true
              filter: {integration: mqtt, domain: binary_sensor, device_class: problem}

# Each sensor that is not listening occupies one run.
mode: parallel
max: 2000

variables:
  players: !input media_players
  critical: !input critical
  deaf_minutes: !input deaf_minutes
  only_alerts: !input alert
  only_problems: !input microphone_problem

triggers:
  # A state trigger would need the entities by name.
  - id: change
    trigger: event
    event_type: state_changed
  - id: start
    trigger: homeassistant
    event: start
  - id: found_at_start
    trigger: event
    event_type: shoutwatch_found_at_start
  - id: button
    trigger: event
    event_type: mobile_app_notification_action

conditions:
  - >-
    {% if trigger.id == 'start' %} true
    {% elif trigger.id == 'found_at_start' %}
      {{ trigger.event.data.automation == this.entity_id }}
    {% elif trigger.id == 'button' %}
      {{ trigger.event.data.get('action', '')
         is match('SHOUTWATCH_(ACKNOWLEDGE|FALSE_ALARM|UNDO)( [\\w-]+/[\\w-]+)+$') }}
    {% else %}
      {% set entity = trigger.event.data.entity_id %}
      {% set before, after = trigger.event.data.old_state, trigger.event.data.new_state %}
      {% if not after %} false
      {% elif after.domain == 'event' %}
        {# A sensor of an earlier release has no history, so its episodes are compared here. #}
        {{ before is not none and before.state != 'unavailable'
           and device_attr(entity, 'model') == 'shoutwatch'
           and (after.attributes.history != before.attributes.get('history')
                if 'history' in after.attributes else 'episode' in after.attributes
                and (after.attributes.episode != before.attributes.get('episode')
                     or after.attributes.event_type != before.attributes.event_type)) }}
      {% else %}
        {{ after.attributes.get('device_class') == 'problem' and after.state != 'off'
           and (before is none or before.state == 'off')
           and device_attr(entity, 'model') == 'shoutwatch' }}
      {% endif %}
    {% endif %}

actions:
  - choose:
      # Automations start last, so they miss the alerts that arrive while Home Assistant starts. A
      # sensor that was already offline never changes its state.
      - conditions: "{{ trigger.id == 'start' }}"
        sequence:
          - repeat:
              for_each: >-
                {% set boot_time = states | map(attribute='last_changed') | min | as_timestamp %}
                {% set found = namespace(items=[]) %}
                {% for state in expand(states.event, states.binary_sensor)
                   if device_attr(state.entity_id, 'model') == 'shoutwatch' %}
                  {% for item in state.attributes.get('history', []) if item.received > boot_time %}
                    {% set found.items = found.items + [{'entity_id': state.entity_id, 'received': item.received}] %}
                  {% endfor %}
                  {% if state.attributes.get('device_class') == 'problem' and state.state != 'off' %}
                    {% set found.items = found.items + [{'entity_id': state.entity_id, 'received': 0}] %}
                  {% endif %}
                {% endfor %}
                {{ found.items | sort(attribute='received') }}
              sequence:
                - event: shoutwatch_found_at_start
                  event_data:
                    automation: "{{ this.entity_id }}"
                    entity_id: "{{ repeat.item.entity_id }}"
                    received: "{{ repeat.item.received }}"

      # A button's action is its name, followed by SENSOR/EPISODE for each room.
      - conditions: "{{ trigger.id == 'button' }}"
        sequence:
          - variables:
              button: "{{ trigger.event.data.action.split()[0] }}"
          - repeat:
              for_each: "{{ trigger.event.data.action.split()[1:] }}"
              sequence:
                - if: "{{ button != 'SHOUTWATCH_ACKNOWLEDGE' }}"
                  then:
                    - action: mqtt.publish
                      data:
                        topic: "shoutwatch/{{ repeat.item.split('/')[0] }}/set/feedback"
                        qos: 1
                        payload: >-
                          {{ {'schema': 1, 'episode': repeat.item.split('/')[1],
                              'verdict': 'none' if button == 'SHOUTWATCH_UNDO' else 'false'} | to_json }}
                - if: "{{ button != 'SHOUTWATCH_UNDO' }}"
                  then:
                    - action: mqtt.publish
                      data:
                        topic: "shoutwatch/{{ repeat.item.split('/')[0] }}/acknowledge"
                        qos: 1
                        payload: >-
                          {{ dict({'verdict': 'false'} if button == 'SHOUTWATCH_FALSE_ALARM' else {},
                                  schema=1, episode=repeat.item.split('/')[1], by='home-assistant',
                                  time=utcnow().isoformat()) | to_json }}

      # An alert, an acknowledgement or a speaker's name.
      - conditions: "{{ trigger.event.data.entity_id.startswith('event.') }}"
        sequence:
          - variables:
              # The histories of all sensors in order of arrival, up to the item that triggered this
              # run, and limited to 15 minutes around its episode.
              timeline: >-
                {% set data = trigger.event.data %}
                {% set devices = ([only_alerts] if only_alerts is string else only_alerts) | map('device_id') | list %}
                {% set ns = namespace(items=[], subject=none) %}
                {% for listed in states.event if device_attr(listed.entity_id, 'model') == 'shoutwatch'
                   and (not devices or device_id(listed.entity_id) in devices) %}
                  {% set is_trigger = listed.entity_id == data.entity_id %}
                  {% set state = data.get('new_state', listed) if is_trigger else listed %}
                  {% set a = state.attributes %}
                  {% set room = {'sensor': device_attr(state.entity_id, 'serial_number'),
                                 'room': device_attr(state.entity_id, 'name')} %}
                  {% set history = a.history if 'history' in a else [] if 'episode' not in a else
                     [{'id': a.id[:12], 'episode': a.episode, 'type': a.event_type, 'late': a.late,
                       'time': as_timestamp(a.time) if a.time_synced else none,
                       'talk_db': a.get('over_talk_db'), 'quiet_db': a.get('over_quiet_db'),
                       'received': state.last_changed.timestamp()}] %}
                  {% set local = namespace(items=[]) %}
                  {% for item in history %}
                    {% set heard = item.time if item.get('late') and item.time else item.received %}
                    {% set local.items = local.items + [dict(item, heard=heard, **room)] %}
                  {% endfor %}
                  {% set ns.items = ns.items + local.items %}
                  {% if is_trigger %}
                    {% set ns.subject = local.items | selectattr('received', 'le', data.get('received', 1e99)) | list | last %}
                  {% endif %}
                {% endfor %}
                {% set items = ns.items | selectattr('received', 'le', ns.subject.received if ns.subject else 0)
                   | sort(attribute='received') %}
                {% set alerts = items | selectattr('id', 'defined') | list %}
                {% set own = alerts | selectattr('episode', 'eq', ns.subject.episode if ns.subject else '') | list %}
                {% set episodes = alerts | selectattr('heard', 'gt', own[-1].heard - 900)
                   | selectattr('heard', 'lt', own[-1].heard + 900) | map(attribute='episode') | unique | list
                   if own else [] %}
                {{ items | selectattr('episode', 'in', episodes) | list }}
              # Goes through the timeline to find what its last item changes. `members` are the
              # alerts that were shown, and an incident is named by the id of its first one.
              # An acknowledgement closes an incident, so that the next alert rings again. So does a
              # player that stops, because it may have kept the incident quiet.
              update: >-
                {% set ns = namespace(members=[], closed=[], answers=[], previous=0, change=none, incident=none) %}
                {% set player_times = expand(players) | map(attribute='last_changed') | map('as_timestamp') | list %}
                {% for item in timeline %}
                  {% if player_times | select('gt', ns.previous) | select('le', item.received) | list %}
                    {% set ns.closed = ns.members | map(attribute='incident') | list %}
                  {% endif %}
                  {% set ns.previous = item.received %}
                  {% set ns.change = none %}
                  {% set open = ns.members | rejectattr('incident', 'in', ns.closed) | list %}
                  {% set shown = open | selectattr('episode', 'eq', item.episode) | list %}
                  {% if item.type == 'acknowledged' %}
                    {% set ns.incident = ns.members | selectattr('episode', 'eq', item.episode)
                       | map(attribute='incident') | list | last | default(none) %}
                    {% set ns.closed = ns.closed + [ns.incident] %}
                    {% set ids = timeline[:loop.index] | selectattr('id', 'defined')
                       | selectattr('episode', 'eq', item.episode) | map(attribute='id') | list %}
                    {% set answer = [ns.incident, item.false_alarm] %}
                    {% if ns.incident and item.alert not in ids[:-1] and answer not in ns.answers
                       and [ns.incident, true] not in ns.answers %}
                      {% set ns.answers = ns.answers + [answer] %}
                      {% set ns.change = 'false_alarm' if item.false_alarm else 'acknowledged' %}
                    {% endif %}
                  {% elif item.type == 'identified' %}
                    {% if shown %}
                      {% set ns.incident = shown[0].incident %}
                      {% set ns.change = 'detail' %}
                    {% endif %}
                  {% elif not shown or (item.type in critical and not shown | selectattr('type', 'in', critical) | list) %}
                    {% set own_incidents = open | selectattr('sensor', 'eq', item.sensor) | map(attribute='incident') | list %}
                    {% set nearby = [] if item.type == 'test' else open | selectattr('is_first')
                       | rejectattr('type', 'eq', 'test') | rejectattr('incident', 'in', own_incidents)
                       | selectattr('heard', 'ge', item.heard - 5) | selectattr('heard', 'le', item.heard + 5) | list %}
                    {% set ns.incident = (shown + nearby) | map(attribute='incident') | first | default(item.id) %}
                    {% set others = open | selectattr('incident', 'eq', ns.incident) | list %}
                    {% set rings = not others or (item.type in critical and not others | selectattr('type', 'in', critical) | list) %}
                    {% set ns.change = 'ring' if rings else 'detail' %}
                    {% set ns.members = ns.members + [dict(item, incident=ns.incident, is_first=not others)] %}
                  {% endif %}
                {% endfor %}
                {{ {'change': ns.change, 'tag': 'shoutwatch-' ~ ns.incident,
                    'members': ns.members | selectattr('incident', 'eq', ns.incident) | list} }}
          - condition: "{{ update.change is not none }}"
          - variables:
              # In alphabetical order, scream comes before shout.
              event_type: "{{ update.members | map(attribute='type') | min }}"
              is_answered: "{{ update.change in ['acknowledged', 'false_alarm'] }}"
              # The latest alert of each room, loudest first.
              rooms: >-
                {% set rooms = update.members | reverse | unique(attribute='sensor', case_sensitive=true) | list %}
                {% set key = 'quiet_db' if rooms | selectattr('talk_db', 'none') | list else 'talk_db' %}
                {{ rooms | rejectattr(key, 'none') | sort(attribute=key, reverse=true)
                   + rooms | selectattr(key, 'none') | reverse | list }}
          - condition: >-
              {{ event_type == 'test' or not expand(players) | selectattr('state', 'eq', 'playing') | list }}
          - action: !input notify
            data:
              title: >-
                {{ {'acknowledged': 'Acknowledged', 'false_alarm': 'False alarm'}
                   .get(update.change, event_type | capitalize) }}: {{ rooms | map(attribute='room') | join(', ') }}
              message: >-
                {% set first = update.members[0] -%}
                {% if not first.late %}Heard at {{ first.heard | timestamp_custom('%H:%M:%S') }}.
                {%- elif first.time %}Heard on {{ first.time | timestamp_custom('%a at %H:%M') }}, and delivered late.
                {%- else %}Heard earlier, and delivered late.{% endif -%}
                {% for room in rooms if room.talk_db is not none or room.quiet_db is not none -%}
                  {% set level_db = room.quiet_db if room.talk_db is none else room.talk_db -%}
                  {{ ' ' ~ room.room ~ ':' if rooms | count > 1 }} {{ level_db | abs | round | int }} dB
                  {{- ' under' if level_db < 0 else ' over' }} {{ 'the quiet room' if room.talk_db is none else 'usual talk' }}.
                {%- endfor -%}
                {% set speakers = timeline | selectattr('type', 'eq', 'identified')
                   | selectattr('episode', 'in', rooms | map(attribute='episode') | list)
                   | map(attribute='speaker') | unique | list -%}
                {% for name in speakers -%}
                  {{ ' Probably' if loop.first else ' and' }} {{ name[:1] | upper }}{{ name[1:] }}{{ '.' if loop.last }}
                {%- endfor %}
              # Without ttl and priority, Android waits until the screen comes on. A detail keeps the
              # channel, because an update on a silent one would cut the ringing short. A push
              # message holds 4 KB, so the buttons cover the ten loudest rooms.
              data: >-
                {% set ns = namespace(targets='') %}
                {% for room in rooms[:10] %}
                  {% set ns.targets = ns.targets ~ ' ' ~ room.sensor ~ '/' ~ room.episode %}
                {% endfor %}
                {% set buttons = [] if is_answered else [{'title': 'Acknowledge', 'action': 'SHOUTWATCH_ACKNOWLEDGE' ~ ns.targets}] %}
                {% if update.change == 'false_alarm' %}
                  {% set buttons = [{'title': 'Undo', 'action': 'SHOUTWATCH_UNDO' ~ ns.targets}] %}
                {% elif event_type != 'test' %}
                  {% set buttons = buttons + [{'title': 'False alarm', 'action': 'SHOUTWATCH_FALSE_ALARM' ~ ns.targets}] %}
                {% endif %}
                {% set last = update.members[-1] %}
                {% set is_stale = last.late and not (last.time and now().timestamp() - last.time < 300) %}
                {% set is_critical = not is_stale and update.members | selectattr('type', 'in', critical) | list %}
                {% set data = {'tag': update.tag, 'actions': buttons, 'ttl': 0, 'priority': 'high'} %}
                {% set channel = {'channel': 'alarm_stream'} if is_critical else {} %}
                {% if is_answered %}
                  {{ dict(data, channel='shoutwatch answered', importance='low',
                          push={'interruption-level': 'passive', 'sound': 'none'}) }}
                {% elif update.change == 'detail' %}
                  {{ dict(data, alert_once=true, push={'interruption-level': 'time-sensitive', 'sound': 'none'}, **channel) }}
                {% elif is_critical %}
                  {{ dict(data, push={'sound': {'name': 'default', 'critical': 1, 'volume': 1.0} }, **channel) }}
                {% else %}
                  {{ dict(data, push={'interruption-level': 'time-sensitive'}) }}
                {% endif %}

    # A sensor has gone offline or deaf. One run per sensor keeps a balance: time without audio adds
    # to it and time with audio subtracts, so a brief recovery does not restart the wait.
    default:
      - variables:
          problem: "{{ trigger.event.data.entity_id }}"
          changed_at: "{{ now().timestamp() }}"
          deaf_s: 0
          is_notified: false
      - condition: >-
          {{ problem in ([only_problems] if only_problems is string else only_problems)
             if only_problems else 'delivery_problem' not in problem }}
      # If an earlier run still monitors this sensor, it announces that, and this run ends.
      - wait_for_trigger:
          - trigger: event
            event_type: shoutwatch_monitoring
            event_data:
              automation: "{{ this.entity_id }}"
              problem: "{{ problem }}"
        timeout: 3
      - condition: "{{ not wait.completed }}"
      - repeat:
          # Home Assistant logs a warning for a longer loop. The next fault starts a new run.
          count: 4000
          sequence:
            - delay: 0.2
            - event: shoutwatch_monitoring
              event_data:
                automation: "{{ this.entity_id }}"
                problem: "{{ problem }}"
            - wait_template: "{{ is_state(problem, 'off') or states[problem] is none }}"
              timeout: "{{ [60 * deaf_minutes - deaf_s - (now().timestamp() - changed_at), 0] | max }}"
            - if: "{{ not wait.completed and not is_notified }}"
              then:
                - action: !input notify
                  data:
                    title: "Not listening: {{ device_attr(problem, 'name') or problem }}"
                    message: >-
                      {{ 'Its microphone has a problem.' if is_state(problem, 'on') else 'It is offline.' }}
                    data: {ttl: 0, priority: high}
                - variables:
                    is_notified: true
            - wait_template: "{{ is_state(problem, 'off') or states[problem] is none }}"
            - variables:
                deaf_s: "{{ [deaf_s + now().timestamp() - changed_at, 60 * deaf_minutes] | min }}"
                changed_at: "{{ now().timestamp() }}"
            - wait_template: "{{ not is_state(problem, 'off') and states[problem] is not none }}"
              timeout: "{{ deaf_s }}"
            - if: "{{ not wait.completed }}"
              then:
                - stop: The sensor is listening again.
            - variables:
                deaf_s: "{{ [deaf_s - (now().timestamp() - changed_at), 0] | max }}"
                changed_at: "{{ now().timestamp() }}"
